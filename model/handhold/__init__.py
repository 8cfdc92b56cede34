"""Hand mesh, object pose and contact from one RGB photograph."""
