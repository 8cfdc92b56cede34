"""Training by epochs over data sets and scenes: the paper's network, and fine-tuning the compact one."""
