"""Correct the joints of labelled photographs with MediaPipe's landmarks, which are sharper on a hand in plain view."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from handhold.geometry.skeleton import AS_IN_MEDIAPIPE
from handhold.modeling.compact.config import VERIFIER_MARGIN, VERIFIER_SIZE
from handhold.modeling.compact.verifier import HandVerifier
from handhold.synthetic.scenes.raster import on_plane
from handhold.synthetic.scenes.render import Scenes
from handhold.training.augmentation import hand_circle, view_grid
from handhold.training.compact.batches import Aims
from handhold.training.everyday.photo_scenes import PhotoScenes
from handhold.training.losses import length
from handhold.training.optimizer import batch_size

SHIFT, TURN = 0.04, 0.15  # radii and radians between a hand's two crops, of which one is mirrored
PRESENT, RIGHT_SIDE = 0.8, 0.75  # the mean chances that the network must give the hand, and its labelled side
MOST_SCATTER, MOST_GAP = 0.045, 0.25  # radii, in the mean: of the two from their middle, and of that from the label
UNCONFIRMED_WEIGHT = 0.5  # of a hand whose label stays as it is


def _look(verifier: HandVerifier, scenes: Scenes, mirrored: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Joints (B, 21, 2) on the scenes' planes at unit depth, and the chances (B,) of a hand and of its side."""
    aims = Aims.at(scenes.joints, torch.full_like(scenes.left, mirrored)).jittered(SHIFT, TURN)
    view, tan = aims.views(VERIFIER_MARGIN)
    crops = grid_sample(scenes.image / 255, view_grid(view, tan, scenes.tan, VERIFIER_SIZE), align_corners=False)
    places, present, right = verifier.landmarks(crops)
    rays = pad(places * tan[:, None, None], (0, 1), value=1) @ view
    return on_plane(rays), present, torch.where(scenes.left == mirrored, right, 1 - right)


def with_landmarks(hands: PhotoScenes, verifier: HandVerifier) -> PhotoScenes:
    """Where the network is sure and roughly agrees, joints move onto its pixels. They keep their depths."""
    scenes, device, rows = hands.scenes, hands.weights.device, []
    for some in torch.arange(len(scenes.tan), device=device).split(batch_size(device, 8)):
        looks = [_look(verifier, scenes[some], mirrored) for mirrored in (False, True)]
        rows.append([torch.stack(column, 1) for column in zip(*looks, strict=True)])
    places, present, right_side = map(torch.cat, zip(*rows, strict=True))
    middle, radius = places.mean(1), hand_circle(scenes.joints)[1]
    sure = (present.mean(1) > PRESENT) & (right_side.mean(1) > RIGHT_SIDE)
    sure &= length(places - middle[:, None]).mean((1, 2)) < MOST_SCATTER * radius
    sure &= length(middle - on_plane(scenes.joints)).mean(1) < MOST_GAP * radius
    moved = sure[:, None, None] & torch.tensor(AS_IN_MEDIAPIPE, device=device)[:, None]
    joints = torch.where(moved, pad(middle, (0, 1), value=1) * scenes.joints[..., 2:], scenes.joints)
    weights = hands.weights * torch.where(sure, 1, UNCONFIRMED_WEIGHT)
    return replace(hands, scenes=replace(scenes, joints=joints), weights=weights)
