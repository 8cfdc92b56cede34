"""Teach the object's stage that everyday things are none of its objects.

Only the logit of "none" is learnt again, on frozen features. The choice among the names, and every pose, stay.
"""

from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from handhold.modeling.compact.config import OBJECT_SIZE
from handhold.modeling.compact.object_stage import ObjectStage
from handhold.synthetic.scenes.layout import lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.raster import cell_places
from handhold.synthetic.scenes.render import render
from handhold.training.augmentation import cut, log_uniform
from handhold.training.compact.batches import ScenePool, object_batch
from handhold.training.everyday.collages import Collages
from handhold.training.everyday.labels import similarity
from handhold.training.features import FeatureCache, Samples, frozen
from handhold.training.loop import Schedule, fit

BATCH = 256
MIX = (0.75, 0.1, 0.0, 0.15)  # grasps, reaching hands, bare hands, things alone
RENEWED = 8  # batches of crops between two renders of as many scenes


def _photographed(collages: Collages, rng: np.random.Generator) -> np.typing.NDArray[np.uint8]:
    picture = collages.draw(rng, {"hand-free": 0.6, "close-ups": 0.2, "unclear": 0.08, "people": 0.12})
    centre, reach = picture.size * rng.uniform(0.25, 0.75, 2), picture.size.max() * log_uniform(rng, 0.1, 0.7)
    middle, scale = np.full(2, (OBJECT_SIZE - 1) / 2), OBJECT_SIZE / 2 / float(reach)
    matrix = similarity(centre, middle, scale, rng.normal(0, 0.4), rng.random() < 0.5)
    return picture.warped_pixels(matrix, OBJECT_SIZE, OBJECT_SIZE)


def train_names(
    stage: ObjectStage, collages: Collages, library: Library, crops: int, minutes: float, folder: Path
) -> None:
    """Half of the `crops` are rendered objects, and half are parts of photographs, which are taken to show none."""
    encoder, pool, calls, none = (
        frozen(stage.encoder),
        ScenePool(lambda: render(library, lay_out(library, RENEWED, MIX)), 4),
        count(1),
        len(library.names),
    )
    change = nn.Linear(stage.SUMMARY, 1, device=library.device)

    @torch.no_grad()
    def make(rng: np.random.Generator, size: int) -> Samples:
        if next(calls) % RENEWED == 0:
            pool.renew()
        scenes = pool.scenes[torch.tensor(rng.integers(len(pool.scenes.tan), size=size // 2))]
        rendered, real = object_batch(scenes, library), np.stack([_photographed(collages, rng) for _ in scenes.tan])
        whole = cell_places(OBJECT_SIZE, library.device).expand(len(real), -1, -1, -1)
        images = torch.cat([rendered.image, cut(torch.tensor(real, device=library.device).permute(0, 3, 1, 2), whole)])
        names = torch.cat([rendered.name, torch.full_like(rendered.name, none)])
        return {"pooled": stage.pooled(encoder(images.to(encoder.mean))[1].float()), "name": names}

    def losses(rng: np.random.Generator) -> dict[str, Tensor]:
        batch = {name: values.to(library.device) for name, values in cache.draw(rng, BATCH).items()}
        logits = stage.names(batch["pooled"]).detach() + nn.functional.pad(change(batch["pooled"]), (none, 0))
        return {"name": cross_entropy(logits, batch["name"].long())}

    cache = FeatureCache(folder / "features", make, crops)
    fit(
        change,
        losses,
        BATCH,
        dict.fromkeys(change.parameters(), 1.0),
        Schedule(minutes=minutes),
        folder / "none.safetensors",
    )
    stage.names.weight.data[none] += change.weight.data[0]
    stage.names.bias.data[none] += change.bias.data[0]
