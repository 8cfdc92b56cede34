"""Make the example's grasp a doubtful one."""

from dataclasses import replace

from handhold.pipeline.hand import HandFinder
from handhold.pipeline.shape import ShapeFinder


def looking_farther(monkeypatch, factor, holding=None):
    """Its hand looks so many times as far away, as a small one does. `holding` replaces the shape stage's logit."""
    find = HandFinder.__call__

    def farther(self, *arguments):
        (hand,) = yield from find(self, *arguments)
        outputs = hand.outputs | {"vertices": factor * hand.outputs["vertices"]}
        return [replace(hand, outputs=outputs, joints=factor * hand.joints)]

    def told(*_):
        yield from ()
        return holding

    monkeypatch.setattr(HandFinder, "__call__", farther)
    if holding is not None:
        monkeypatch.setattr(ShapeFinder, "holding", told)
