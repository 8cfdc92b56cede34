"""Predictions for a whole video: followed, steadied and smoothed."""

from handhold.video.files import Video, write_video
from handhold.video.tracking import Model, batches, track

__all__ = ["Model", "Video", "batches", "track", "write_video"]
