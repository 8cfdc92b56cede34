"""Predictions for a whole video: followed, steadied and smoothed."""

from handhold.video.reading import Video
from handhold.video.tracking import Model, batches, iter_track, track
from handhold.video.writing import write_video

__all__ = ["Model", "Video", "batches", "iter_track", "track", "write_video"]
