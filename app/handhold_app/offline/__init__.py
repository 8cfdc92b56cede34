"""Predictions for files on disk: what `handhold predict` reads, where it writes, and the run itself."""
