"""Batches, losses and trainers of the compact network's locator, hand, object and refinement stages."""
