"""Measure a bundle. `protocol` asks it about labelled frames, `scoring` scores each answer, `report` sums them up."""
