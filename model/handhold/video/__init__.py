"""Predictions over time. Start at `tracker.Tracker`, which takes one frame after another through:

tracks        which hand or object is which, and where each is expected next
shapes        the one shape of a thing without a name
smoothing     less jitter, with the `filters`
grasps        contact after smoothing, and the events of grasp and release

`offline` does the same for a whole video, whose later frames help too. `reading`, `writing` and `live` handle pixels.
"""

from handhold.video.live import LiveVideo
from handhold.video.offline import batches, iter_track, track
from handhold.video.reading import Video
from handhold.video.tracker import Model, Tracker
from handhold.video.writing import write_video

__all__ = ["LiveVideo", "Model", "Tracker", "Video", "batches", "iter_track", "track", "write_video"]
