"""Synthetic training data: the assets, and the scenes rendered from them."""
