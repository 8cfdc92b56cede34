"""The ablations, and the framings whose labels must follow their pixels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from handhold import Predictor
from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.datasets.frames import Frame
from handhold.evaluation.ablations.framings import framings
from handhold.evaluation.ablations.shapes import unnamed_surfaces
from handhold.evaluation.ablations.trial import Trial, table
from handhold.evaluation.protocol import predict_frames
from handhold.evaluation.scoring import Scorer
from handhold.pipeline.compact import Finish
from handhold.synthetic.scenes.library import Library
from support.dataset_trees import NAME, ROTATION, TEMPLATES, truth
from support.example import IMAGE, TRUTH
from support.shipped import shipped_backend


@pytest.mark.parametrize("name", [name for name in framings(TEMPLATES) if name != "12 megapixels"])
def test_a_framing_keeps_a_joint_on_its_pixel(name):
    def pixel(frame):
        x, y = frame.joints[12, :2] / frame.joints[12, 2] * frame.intrinsics[:2] + frame.intrinsics[2:]
        return round(y), round(x)

    (vertices, joints, translation), image = truth(0), np.zeros((640, 640, 3), np.uint8)
    frame = Frame(
        "1", image, (500, 500, 319.5, 319.5), "right", NAME, ROTATION, translation, joints[0], joints, vertices
    )
    row, column = pixel(frame)
    image[row - 2 : row + 3, column - 2 : column + 3] = 255
    framed = framings(TEMPLATES)[name](frame)
    assert framed.image[pixel(framed)].min() > 200


@pytest.mark.slow
def test_trials_are_scored_like_any_prediction_and_stop_where_they_are_told():
    bundle, joints = Bundle.open(shipped_folder()), np.array(TRUTH["joints"])
    frame = Frame("0", IMAGE, TRUTH["intrinsics"], TRUTH["side"], TRUTH["object"], wrist=joints[0], joints=joints)
    served = Trial(bundle)
    rows = {"served": served([frame]), "plain": Trial(bundle, Finish.REFINED, attention=False)([frame])}
    expected = Scorer(TEMPLATES).headline(frame, *predict_frames(Predictor(), [frame], "nothing"))
    assert {name: rows["served"][0][name] for name in expected} == pytest.approx(expected, abs=0.01)
    assert rows["plain"][0]["max_penetration"] > expected["max_penetration"]
    assert f"| served | 1 | {expected['joints_from_wrist']:.1f} | – | – | 1.00 |" in table("Version", rows)
    farther = replace(frame, wrist=1.5 * joints[0])
    assert served([farther], "wrist_depth")[0]["wrist"] < 50 < served([farther])[0]["wrist"]


@pytest.mark.slow
def test_an_unnamed_surface_is_scored_beside_the_ball(material):
    torch.manual_seed(0)
    predictor, library = Predictor(backend=shipped_backend()), Library(material, torch.device("cpu"), 8)
    _, name, count, surface, ball, _ = unnamed_surfaces(predictor, library, 3).splitlines()[2].split("|")
    assert name.strip() == "all" and int(count) > 0 and 0 < float(surface) <= 60 and 0 < float(ball) < 60
