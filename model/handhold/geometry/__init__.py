"""Vectors, meshes, distances and contact, in NumPy."""
