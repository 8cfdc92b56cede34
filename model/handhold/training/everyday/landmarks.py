"""Label photographs' hands with MediaPipe's landmarks, for a model that must not learn its own earlier answers."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from handhold.synthetic.assets.pretrained import LandmarkNetwork
from handhold.synthetic.scenes.layout import PHOTO, UNPOSED
from handhold.synthetic.scenes.raster import on_plane
from handhold.synthetic.scenes.render import Scenes
from handhold.training.augmentation import hand_circle, view_grid
from handhold.training.compact.batches import Aims
from handhold.training.everyday.photo_scenes import PhotoScenes
from handhold.training.losses import length
from handhold.training.optimizer import batch_size

LOOKS, SHIFT, TURN = 6, 0.04, 0.15  # crops of each hand, half of them mirrored; so many radii and radians apart
PRESENT, RIGHT_SIDE = 0.8, 0.75  # the mean chances that the network must give the hand, and its labelled side
MOST_SCATTER, MOST_GAP = 0.06, 0.25  # radii, in the mean: among the looks, and from the labelled joints
UNPOSED_WEIGHT = 0.3  # a hand without joints teaches only that it is one


def _look(network: LandmarkNetwork, scenes: Scenes, mirrored: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Joints (B, 21, 2) on the scenes' planes at unit depth, and the chances (B,) of a hand and of its side."""
    aims = Aims.at(scenes.joints, torch.full_like(scenes.left, mirrored)).jittered(SHIFT, TURN)
    view, tan = aims.views(network.MARGIN)
    crops = grid_sample(scenes.image / 255, view_grid(view, tan, scenes.tan, network.SIZE), align_corners=False)
    places, present, right = network(crops)
    rays = pad(places * tan[:, None, None], (0, 1), value=1) @ view
    return on_plane(rays), present, torch.where(scenes.left == mirrored, right, 1 - right)


def with_landmarks(hands: PhotoScenes, network: LandmarkNetwork) -> PhotoScenes:
    """A hand keeps only its projection, and only if the network is sure of that and agrees with the label."""
    scenes, rows = hands.scenes, []
    for some in torch.arange(len(scenes.tan), device=scenes.tan.device).split(batch_size(scenes.tan.device, 8)):
        looks = [_look(network, scenes[some], number % 2 == 1) for number in range(LOOKS)]
        rows.append([torch.stack(column, 1) for column in zip(*looks, strict=True)])
    places, present, right_side = map(torch.cat, zip(*rows, strict=True))
    mean, radius = places.mean(1), hand_circle(scenes.joints)[1]
    sure = (present.mean(1) > PRESENT) & (right_side.mean(1) > RIGHT_SIDE) & (scenes.kind != UNPOSED)
    sure &= length(places - mean[:, None]).mean((1, 2)) < MOST_SCATTER * radius
    sure &= length(mean - on_plane(scenes.joints)).mean(1) < MOST_GAP * radius
    joints = torch.where(sure[:, None, None], pad(mean, (0, 1), value=1) * scenes.joints[..., 2:], scenes.joints)
    scenes = replace(scenes, joints=joints, kind=torch.where(sure, PHOTO, UNPOSED))
    return replace(hands, scenes=scenes, weights=hands.weights * torch.where(sure, 1, UNPOSED_WEIGHT))
