"""Training, importing and exporting the paper's full-size network."""
