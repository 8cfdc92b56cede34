"""Dense Mutual Attention in PyTorch."""
