"""A model bundle: its manifest, its hand and its object templates."""
