"""Vectors, meshes, the skeleton, alignment, depth fusion and contact. No network is needed here."""
