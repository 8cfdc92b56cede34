"""Estimates with chosen mistakes, against depth images of the truth."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from handhold.bundle.manifest import Bundle
from handhold.depth_images import load_depth
from handhold.evaluation.ablations.cameras import as_sensed
from handhold.geometry.contact import template_of
from handhold.pipeline.config import load_config
from handhold.pipeline.depth_fit import DepthFit
from handhold.pipeline.estimates import Estimate, HandEstimate, ObjectEstimate
from support.depth import depth_of
from support.grasps import CAMERA, HAND, PALM_TO_CAMERA, TEMPLATES, WEIGHTS, grasp, make_object, unnamed

FIT = DepthFit(HAND, load_config(Bundle.open(WEIGHTS)))
LYING = Rotation.from_euler("y", 90, degrees=True).as_matrix()


def clear_grasp(**placement):
    """The object lies beside the fingers and a little beyond them, so that the truth has no collision."""
    return replace(grasp(**placement), object=make_object("006_mustard_bottle", LYING, [0.03, -0.06, 0.63]))


def estimate(truth, hand_factor, object_factor=1.0, tilt=0.0):
    """Each on its true line of sight, at a wrong distance. `tilt` turns the hand about its middle."""
    middle, held = truth.hand.vertices.mean(0), truth.object
    vertices = hand_factor * (Rotation.from_rotvec([tilt, 0, 0]).apply(truth.hand.vertices - middle) + middle)
    hand = HandEstimate(truth.hand.side, 1, vertices, HAND.regressor @ vertices, np.ones(21))
    if held is None:
        return Estimate(hand, None)
    template = template_of(held, TEMPLATES)
    if held.name is None:
        template = replace(template, vertices=object_factor * template.vertices)
    return Estimate(hand, ObjectEstimate(template, 1, held.rotation, object_factor * held.translation))


def fitted(estimates, depth):
    return FIT(estimates, load_depth(depth, None, (CAMERA.width, CAMERA.height)), CAMERA)


def sensed(*meshes):
    return as_sensed(depth_of(CAMERA, *meshes, wall=0.9), 0.9, np.random.default_rng(0))


def miss(found, truth):
    return np.linalg.norm(found.hand.joints - truth.hand.joints, axis=1).max()


@pytest.mark.parametrize(("side", "factor"), [("right", 0.6), ("left", 1.5)])
def test_distance_size_and_tilt_are_mended_despite_noise_and_holes(side, factor):
    truth = clear_grasp(side=side)
    (found,) = fitted([estimate(truth, factor, 1.1, tilt=0.15)], sensed(truth.hand, truth.object))
    assert miss(found, truth) < 0.007
    assert np.linalg.norm(found.object.translation - truth.object.translation) < 0.007
    assert found.object.template is TEMPLATES[truth.object.name]


def test_a_thing_without_a_name_gets_its_size():
    truth = unnamed(grasp(PALM_TO_CAMERA), (0.03, 0.02, 0.02))
    (found,) = fitted([estimate(truth, 1.3, 1.3)], sensed(truth.hand, truth.object))
    np.testing.assert_allclose(found.object.template.size, truth.object.size, rtol=0.02)


@pytest.mark.parametrize("reported", [True, False])
def test_an_object_that_covers_half_the_hand_is_not_taken_for_it(reported):
    truth = replace(grasp(PALM_TO_CAMERA), object=make_object("009_gelatin_box", np.eye(3), [0, 0.03, 0.49]))
    depth = sensed(truth.hand, truth.object)
    covered = depth_of(CAMERA, truth.object)[depth_of(CAMERA, truth.hand) < 1] < 1
    assert covered.mean() > 0.5
    (found,) = fitted([estimate(truth if reported else replace(truth, object=None), 0.9, 0.9)], depth)
    assert miss(found, truth) < 0.007


def test_a_hand_in_a_hole_moves_with_its_object_and_nothing_moves_without_samples():
    truth = clear_grasp()
    depth, wrong = sensed(truth.hand, truth.object), estimate(truth, 1.1, 1.1)
    depth[depth_of(CAMERA, truth.hand) < 1] = np.nan
    assert miss(fitted([wrong], depth)[0], truth) < 0.01
    assert np.array_equal(fitted([wrong], np.zeros_like(depth))[0].hand.vertices, wrong.hand.vertices)


def test_two_hands_on_one_thing_keep_one_pose():
    one, other = clear_grasp(), clear_grasp(wrist=(0.12, 0.09, 0.55), side="left")
    first, second = fitted(
        [estimate(each, 1.1, 1.1) for each in (one, other)], sensed(one.hand, other.hand, one.object)
    )
    assert first.object is second.object and miss(second, other) < 0.01
