"""Batches, losses, the training loop and export."""
