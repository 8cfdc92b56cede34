"""The ablations, and the framings whose labels must follow their pixels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from handhold import Predictor
from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.datasets.frames import Frame
from handhold.evaluation.ablations.hand_sizes import depth_gap, scaled_grasps
from handhold.evaluation.ablations.shapes import unnamed_surfaces
from handhold.evaluation.ablations.trial import Trial, table
from handhold.evaluation.framings import framings
from handhold.evaluation.protocol import predict_frames
from handhold.evaluation.scoring import Scorer
from handhold.geometry.contact import Surface
from handhold.pipeline.compact import Finish
from handhold.results import Hand, HeldObject, Prediction
from handhold.synthetic.scenes.grasps import Grasper, mirror_signs
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.rig import RIG_FILE, Build, Rig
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


@pytest.mark.slow
def test_an_unnamed_surface_is_scored_beside_the_ball(material):
    torch.manual_seed(0)
    predictor, library = Predictor(backend=shipped_backend()), Library(material, torch.device("cpu"), 8)
    _, name, count, surface, ball, _ = unnamed_surfaces(predictor, library, 3).splitlines()[2].split("|")
    assert name.strip() == "all" and int(count) > 0 and 0 < float(surface) <= 60 and 0 < float(ball) < 60


@pytest.mark.slow
def test_a_small_hand_is_small_and_touches_the_object_at_its_true_size():
    torch.manual_seed(0)
    rig, template = Rig.load(RIG_FILE), TEMPLATES[NAME]
    grasps = scaled_grasps(Grasper(rig), 0, template, 0.8, 3)
    skin = rig.skin(grasps.angles, Build(grasps.blend, grasps.stretch), rig.mesh_indices)[0]
    placed = (skin * mirror_signs(grasps.left)) @ grasps.rotation.mT + grasps.translation[:, None]
    nearest = [Surface(template).query(hand.double().numpy())[0].min() for hand in placed]
    palms = (rig.regressor[9] @ skin - rig.regressor[0] @ skin).norm(dim=1)
    usual = ((rig.regressor[9] - rig.regressor[0]) @ rig.vertices[rig.mesh_indices]).norm()
    assert len(grasps) == 3 and np.abs(nearest).max() < 0.006 and palms.mean() / usual == pytest.approx(0.8, abs=0.08)


def test_the_gap_in_depth_is_that_of_the_hand_against_its_object():
    vertices, joints, translation = truth(0)
    frame = Frame("1", None, (500, 500, 0, 0), "right", NAME, ROTATION, translation, joints[0], joints, vertices)
    farther = np.array([0, 0, 0.01])
    posed = TEMPLATES[NAME].vertices @ ROTATION.T + translation + farther
    hand = Hand("right", 1, joints + 3 * farther, None, None, None, None, None, "open")
    answer = Prediction(None, None, hand, HeldObject(NAME, 1, ROTATION, translation + farther, posed, None), None)
    assert depth_gap(frame, answer, TEMPLATES) == pytest.approx({"depth_gap": 20})
    assert depth_gap(replace(frame, object="025_mug"), answer, TEMPLATES) == {}
