"""One module for each command. Heavy imports stay inside the command functions."""
