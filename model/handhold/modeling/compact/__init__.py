"""The shipped network, one module for each stage."""
