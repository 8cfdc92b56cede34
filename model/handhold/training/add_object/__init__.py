"""Teach a bundle one more object, from its scan alone."""
