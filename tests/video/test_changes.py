"""Which tiles a live search takes, as a picture changes."""

import numpy as np
import pytest

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Circle
from handhold.video.changes import TileSchedule, thumbnail

CONFIG, SIZE = load_config(Bundle.open(shipped_folder())), (640, 480)
CLOSE_UP, SMALL = Circle(np.array([130.0, 120]), 80), Circle(np.array([130.0, 120]), 30)


def searches(frames, hand):
    """The tiles of each frame after the first, 0.4 s apart."""
    schedule = TileSchedule.start(CONFIG, SIZE, thumbnail(frames[0], SIZE), 0)
    for number, frame in enumerate(frames[1:], 1):
        tiles, schedule = schedule.advance(thumbnail(frame, SIZE), [hand], 0.4 * number)
        yield tiles


def scene(*boxes, level=200, seed=0):
    frame = np.random.default_rng(seed).integers(90, 110, (*SIZE[::-1], 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        frame[y0:y1, x0:x1] = level
    return frame


def shows(tiles, place):
    return any((abs(tile.centre - place) < tile.radius).all() for tile in tiles)


def test_noise_and_the_hands_own_motion_are_not_searched_but_every_tile_is_in_the_end():
    frames = [scene((100, 80, 160, 160), level=255 * (number % 2), seed=number) for number in range(13)]
    tiles = list(searches(frames, CLOSE_UP))
    assert not any(tiles[:9]) and len({tuple(tile.centre) for some in tiles[9:] for tile in some}) == 6


@pytest.mark.parametrize("place", [(600, 440), (330, 450), (20, 400), (445, 240)])
def test_a_tiny_newcomer_is_searched_at_once_though_an_arm_keeps_three_tiles_changing(place):
    arm, newcomer = (130, 60, 640, 140), (*np.subtract(place, 12), *np.add(place, 12))
    frames = [scene(arm, level=0), scene(arm), scene(arm, level=0), scene(arm, newcomer)]
    *_, tiles = searches(frames, CLOSE_UP)
    assert len(tiles) == 2 and shows(tiles, place)


def test_when_all_changes_tiles_take_turns_only_beside_a_close_up():
    frames = [scene(), *[scene((0, 0, *SIZE))] * 4]
    assert [len(tiles) for tiles in searches(frames, CLOSE_UP)] == [2, 2, 2, 0]
    assert [len(tiles) for tiles in searches(frames, SMALL)] == [6, 0, 0, 0]
