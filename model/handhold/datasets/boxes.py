"""The crop that the paper's protocol gives away, from a frame's labels."""

import numpy as np

from handhold.bundle.templates import Template
from handhold.datasets.frames import Frame
from handhold.options import Box, clip_box
from handhold.pipeline.crops import Picture, box_around
from handhold.pipeline.paper import squared


def given_box(frame: Frame, template: Template | None) -> Box | None:
    """In whole pixels, around the hand and the object. None unless the labels place all that the frame shows."""
    picture, places = Picture(frame.image, frame.intrinsics), []
    if frame.box is not None:
        return clip_box(tuple(frame.box.tolist()), *picture.size.tolist())
    hand = frame.joints if frame.vertices is None else frame.vertices
    if frame.hand_box is not None:
        places.append(frame.hand_box)
    elif hand is not None:
        places.append(picture.project(hand))
    if template and frame.rotation is not None and frame.translation is not None:
        places.append(picture.project(template.vertices @ frame.rotation.T + frame.translation))
    if not places or len(places) < bool(frame.side) + bool(frame.object):
        return None
    x0, y0, x1, y1 = np.rint(squared(box_around(np.vstack(places)), picture) + 0.5).astype(int).ravel().tolist()
    return clip_box((x0, y0, x1, y1), *picture.size.tolist())
