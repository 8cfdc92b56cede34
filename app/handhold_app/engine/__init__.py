"""Admission, the batching queue, metrics and settings. Nothing here knows of HTTP."""
