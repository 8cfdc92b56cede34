"""The measures of robustness, on answers whose faults are known."""

from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from handhold.datasets.frames import Frame
from handhold.datasets.photos import write_photos
from handhold.evaluation.framings import shifted, third_outside
from handhold.evaluation.robustness import confidence_table, steadiness_table
from handhold.results import Camera, Hand, ModelInfo, Prediction
from handhold_app.cli import app
from support.example import EXAMPLE, IMAGE, PLACES, TRUTH

JOINTS = np.array(TRUTH["joints"])
FRAME = Frame("0", IMAGE, TRUTH["intrinsics"], TRUTH["side"], wrist=JOINTS[0], joints=JOINTS, file=EXAMPLE)


def places(frame):
    return frame.joints[:, :2] / frame.joints[:, 2:] * frame.intrinsics[:2] + frame.intrinsics[2:]


def answer(joints):
    hand = Hand("right", 1, joints, None, None, None, None, None, "open")
    return Prediction(ModelInfo("known", "1"), Camera(1, 1, FRAME.intrinsics, False), hand, None, None)


@pytest.mark.parametrize("shift", [(1, 0), (0, -1)])
def test_a_shift_takes_pixels_and_intrinsics_along(shift):
    moved = shifted(FRAME, *shift)
    before, after = PLACES.round().astype(int), places(moved).round().astype(int)
    assert (after - before == shift).all() and moved.file is None
    assert (moved.image[after[:, 1], after[:, 0]] == IMAGE[before[:, 1], before[:, 0]]).all()


def test_a_third_of_the_hand_is_cut_off():
    cut = third_outside(FRAME)
    pixels, size = places(cut), cut.image.shape[1::-1]
    shown = np.ptp(pixels.clip(0, size), axis=0) / np.ptp(pixels, axis=0)
    assert sorted(shown) == pytest.approx([2 / 3, 1], abs=0.01) and cut.file is None


def test_a_hand_that_moves_as_a_whole_is_steady_from_its_wrist():
    moved = [answer(JOINTS + np.array([0, 0, step])) for step in (0.001, 0.002, 0.009)]
    table = steadiness_table([answer(JOINTS)] * 4, [*moved, replace(moved[0], hand=None)])
    assert "| In the camera's frame | 3 | 4.00 | 2.00 |" in table and "| From the wrist | 3 | 0.00 | 0.00 |" in table


def test_confidence_is_compared_with_the_share_of_right_joints():
    table = confidence_table([{"joint_confidence": [0.9, 0.9, 0.6, 0.3], "joint_errors": [5, 30, 10, 40]}], 0.02)
    assert "| 0.85 to 1 | 2 | 0.90 | 0.50 |" in table and "| All | 4 | 0.67 | 0.50 | 0.625 |" in table


def test_the_command_tells_the_model_the_truth_about_as_many_frames_as_asked(tmp_path):
    write_photos(tmp_path, [replace(FRAME, joints=1.5 * JOINTS)] * 3)  # a giant's hand, which looks nearer than it is
    output = CliRunner().invoke(app, ["evaluate", str(tmp_path), "--robustness", "--limit", "1"]).stdout
    rows = {cells[1].strip(): cells[2:-1] for line in output.splitlines() if len(cells := line.split("|")) > 2}
    as_given, _, told_depth, _ = map(float, rows["`wrist`"])
    assert [int(count) for count in rows["Pictures"]] == [1] * 4 and told_depth < 50 < as_given
    assert 0 < float(rows["From the wrist"][1]) < 10
