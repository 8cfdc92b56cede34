"""Pictures of what the network makes of a batch."""

from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from handhold.geometry.skeleton import PARENTS
from handhold.modeling.compact.network import CompactNetwork
from handhold.training.batches import Batch
from handhold.training.crops import on_plane

SIDE, COLUMNS = 224, 8


@torch.no_grad()
def save_preview(network: CompactNetwork, batch: Batch, path: Path) -> None:
    """Three rows: the located hand (red) and object (blue); true (green) and rough (red) joints; the rough object."""
    whole, hand, held = (part.image[:COLUMNS] for part in batch)
    hand_tan, object_tan = batch.hand.tan[:COLUMNS], batch.object.tan[:COLUMNS]
    found = network.locator(whole)
    joints = network.hand(hand, hand_tan)[0].joints
    rough = network.object(held, object_tan, held.new_zeros(len(held), len(network.grasp.templates)))
    points = network.grasp.templates[rough.number, ::3] @ rough.rotation.mT + rough.translation[:, None]

    marks = torch.cat(
        [found.hand_cells[:, :1], torch.full_like(found.handled_cells, -9), found.handled_cells], 1
    ).sigmoid()
    rows = [(whole + interpolate(marks, scale_factor=8)) / 2, hand, held]
    tiles = torch.stack([interpolate(row, SIDE).clamp(0, 1) * 255 for row in rows]).byte().permute(0, 1, 3, 4, 2)
    images = np.ascontiguousarray(tiles.cpu().numpy())

    def pixels(places: Tensor, tan: Tensor) -> np.typing.NDArray[np.int32]:
        return np.asarray(
            ((on_plane(places) / tan[:, None, None] + 1) * SIDE / 2).clamp(-SIDE, 2 * SIDE).cpu(), np.int32
        )

    for skeletons, colour in [(batch.hand.points[:COLUMNS, :21], (0, 255, 0)), (joints, (255, 0, 0))]:
        for image, skeleton in zip(images[1], pixels(skeletons, hand_tan), strict=True):
            cv2.polylines(image, list(np.stack([skeleton, skeleton[list(PARENTS)]], 1)), False, colour)
    for image, dots in zip(images[2], pixels(points, object_tan), strict=True):
        cv2.polylines(image, list(dots[:, None]), True, (0, 255, 255), 2)
    Image.fromarray(np.vstack([np.hstack(list(row)) for row in images])).save(path, quality=85)
