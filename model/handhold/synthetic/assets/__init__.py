"""Builders of the hand, the object templates and the training material."""
