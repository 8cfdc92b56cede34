"""Train the teacher's head on collages, whose frozen features are computed once and cached."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from handhold.modeling.teacher import MAP_STRIDE, MASK_CELLS, PATCH, Backbone, TeacherHead
from handhold.training.everyday.collages import Collages
from handhold.training.everyday.hand_maps import as_images, coverage, map_losses, map_targets
from handhold.training.everyday.labels import ARM, DOUBTFUL, FIRST_HAND, HELD, LabelledPicture
from handhold.training.features import FeatureCache
from handhold.training.loop import Schedule, fit

SIZE, BATCH = 16 * PATCH, 24


def _masks(picture: LabelledPicture) -> Tensor:
    """The teacher's three masks, and then where they are known."""
    cells = (SIZE // PATCH * MASK_CELLS,) * 2
    masks = (picture.parts == ARM, picture.parts == HELD, picture.parts >= FIRST_HAND, picture.parts != DOUBTFUL)
    return torch.tensor(np.stack([coverage(mask, cells) for mask in masks]))


def train_teacher(backbone: Backbone, collages: Collages, samples: int, minutes: float, path: Path) -> TeacherHead:
    """The head is saved as `path`. The features of `samples` collages lie beside it, and earlier runs' are reused."""

    def make(rng: np.random.Generator, count: int) -> dict[str, Tensor]:
        pictures = [collages.scene(rng, SIZE) for _ in range(count)]
        return {
            "tokens": backbone(as_images([picture.pixels for picture in pictures])).half(),
            "maps": torch.tensor(np.stack([map_targets(picture, MAP_STRIDE) for picture in pictures])),
            "masks": torch.stack([_masks(picture) for picture in pictures]).half(),
        }

    def losses(rng: np.random.Generator) -> dict[str, Tensor]:
        batch = cache.draw(rng, BATCH)
        maps, masks = head(batch["tokens"])
        mask_loss = binary_cross_entropy_with_logits(masks, batch["masks"][:, :3], batch["masks"][:, 3:])
        return map_losses(maps, batch["maps"]) | {"masks": 12 * mask_loss}

    cache = FeatureCache(path.with_name("features"), make, samples)
    head = TeacherHead(cache.draw(np.random.default_rng(), 1)["tokens"].shape[1])
    fit(head, losses, BATCH, dict.fromkeys(head.parameters(), 1.0), Schedule(minutes=minutes), path)
    return head
