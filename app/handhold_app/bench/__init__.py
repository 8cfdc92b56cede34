"""Time handhold and its peers in turn, in one run."""
