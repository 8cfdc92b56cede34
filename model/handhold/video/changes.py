"""Where a camera's picture has changed beside the followed hands. Only there can a new hand have come."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy import ndimage

from handhold.arrays import Floats, Pixels
from handhold.geometry.vectors import lengths
from handhold.pipeline.config import PipelineConfig
from handhold.pipeline.crops import Circle
from handhold.pipeline.detection import Detector

CELLS = 80  # along the longer side, so that the smallest hand which a tile can find is four cells long
THINNEST_CHANGE = 2  # cells; the smallest palm is as wide, and the edge of something that sways is thinner
SAMPLES = 4  # pixels that are averaged along a cell; reading all of a large frame would be slow


def thumbnail(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """A pixel for each cell of a picture of `size` (width, height), of which `pixels` may be a smaller copy."""
    width, height = (max(1, round(CELLS * side / max(size))) for side in size)
    samples = cv2.resize(pixels, (SAMPLES * width, SAMPLES * height), interpolation=cv2.INTER_LINEAR)
    return np.asarray(cv2.resize(samples, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


@dataclass(frozen=True)
class TileSchedule:
    """Which of the detector's tiles a search takes. It is never changed, so a frame that fails leaves no trace.

    Places are pixels of a picture of `size` (width, height).
    """

    config: PipelineConfig
    size: tuple[int, int]
    cells: Pixels  # the `thumbnail` at the last search
    hands: Sequence[Circle]  # that were followed then
    tiles: Sequence[Circle]
    searched_at: tuple[float, ...]  # for each tile, in seconds
    changed: frozenset[int] = frozenset()  # the tiles that have changed since then

    @staticmethod
    def start(config: PipelineConfig, size: tuple[int, int], cells: Pixels, time: float) -> "TileSchedule":
        """At a frame that is searched everywhere."""
        tiles = Detector(config.detection).tiles(np.array(size, float))
        return TileSchedule(config, size, cells, (), tiles, (time,) * len(tiles))

    def advance(self, cells: Pixels, hands: Sequence[Circle], time: float) -> tuple[list[Circle], "TileSchedule"]:
        """The tiles to search in a later frame, and the schedule after that.

        A change apart from the followed hands comes first, then one that may be their arm or object, and last a still
        tile that is unseen for long. Among equals the oldest comes first, and no change waits for longer than that.
        """
        tracking, (changed_now, apart) = self.config.tracking, self._changed_tiles(cells, hands)
        changed = self.changed | changed_now
        stale = {number for number, at in enumerate(self.searched_at) if time - at >= tracking.full_search_interval}
        first = apart | (changed & stale)
        due = sorted(changed | stale, key=lambda tile: (tile not in first, tile not in changed, self.searched_at[tile]))
        if any(hand.radius > self.config.detection.close_up_radius * max(self.size) for hand in hands):
            due = due[: tracking.close_up_tiles]
        searched_at = tuple(time if number in due else at for number, at in enumerate(self.searched_at))
        after = replace(self, cells=cells, hands=hands, searched_at=searched_at, changed=changed - set(due))
        return [self.tiles[number] for number in due], after

    def _changed_tiles(self, cells: Pixels, hands: Sequence[Circle]) -> tuple[set[int], set[int]]:
        """The tiles that have changed beside the hands, and of those the ones with a change that adjoins no hand."""
        tracking = self.config.tracking
        rows, columns = np.indices(cells.shape[:2])
        places = (np.dstack([columns, rows]) + 0.5) * max(self.size) / CELLS
        is_own = np.zeros(cells.shape[:2], bool)
        for hand in (*self.hands, *hands):
            is_own |= lengths(places - hand.centre) < tracking.own_change_reach * hand.radius
        differs = cv2.absdiff(cells, self.cells).max(2) > tracking.changed_level
        is_changed = ndimage.binary_opening(differs, np.ones((THINNEST_CHANGE,) * 2)) & ~is_own
        is_apart = is_changed & ~ndimage.binary_propagation(is_own, mask=is_own | differs)

        def tiles_with(marked: Floats) -> set[int]:
            return {n for n, tile in enumerate(self.tiles) if (abs(marked - tile.centre) < tile.radius).all(1).any()}

        return tiles_with(places[is_changed]), tiles_with(places[is_apart])
