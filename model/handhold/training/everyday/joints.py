"""Train the joint head on the verifier's frozen features, of renders and of photographs that a teacher has posed."""

from pathlib import Path

import torch
from numpy.random import Generator

from handhold.geometry.skeleton import PARENTS
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import VERIFIER_MARGIN, VERIFIER_SIZE
from handhold.modeling.compact.verifier import HandVerifier
from handhold.synthetic.scenes.chance import chance, uniform
from handhold.synthetic.scenes.layout import TAUGHT
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import Scenes
from handhold.training.augmentation import cut, to_crop, view_grid
from handhold.training.compact.batches import LEAST_VISIBLE, Aims, draw
from handhold.training.everyday.examples import Examples, Photographs
from handhold.training.features import FeatureCache, Samples, frozen
from handhold.training.loop import Schedule, fit
from handhold.training.losses import Terms, error_likelihood, length, smoothed_binary_entropy

BATCH = 64
MIX, WIDEST = (0.68, 0.08, 0.24), 1.5  # of the renders: grasps, reaching hands and bare ones; times the usual view
PHOTOGRAPH_SHARE = 0.3  # of the crops


def train_joint_head(
    verifier: HandVerifier, library: Library, photos: Photographs, samples: int, schedule: Schedule, folder: Path
) -> Progress:
    """`folder` keeps the frozen features of `samples` crops, and the head's checkpoint."""
    head, encoder, device = verifier.joint_head, frozen(verifier.encoder), library.device
    examples, posed = Examples(library, photos, MIX, library.grasps, WIDEST), photos.hands.scenes.kind == TAUGHT

    @torch.no_grad()
    def make(_: Generator, count: int) -> Samples:
        real = round(PHOTOGRAPH_SHARE * count) if posed.any() else 0
        pool, photographed = examples.renders(count - real), draw(photos.hands.weights * posed, real + 1)[1:]
        renders = pool[draw((pool.visible[:, 0] > LEAST_VISIBLE).float(), count - real)]
        scenes = Scenes.join([photos.hands.scenes[photographed], renders])
        scenes = examples.varied(scenes, torch.arange(0, real, 2, device=device))
        aims = Aims.at(scenes.joints, chance(0.5, (count,), device)).jittered(
            0.1, uniform(0.1, 0.5, (count, 1), device)
        )
        view, tan = aims.views(VERIFIER_MARGIN)
        images, joints = cut(scenes.image, view_grid(view, tan, scenes.tan, VERIFIER_SIZE)), scenes.joints @ view.mT
        (*_fine, middle, coarse), pooled = encoder(images.to(encoder.mean))
        truth = {"points": to_crop(joints, joints[..., 2].mean(1), tan), "right": aims.mirrored == scenes.left}
        return {"middle": middle.half(), "coarse": coarse.half(), "pooled": pooled.half()} | truth

    def losses(rng: Generator) -> Terms:
        batch = {name: values.to(device) for name, values in cache.draw(rng, BATCH).items()}
        with torch.autocast(device.type, enabled=False):
            landmarks = verifier.head.landmarks(batch["pooled"])[:, 2:].unflatten(1, (21, 2)).detach()
        found = head(batch["middle"], batch["coarse"], batch["pooled"], landmarks)
        rows, sides = torch.arange(BATCH), batch["right"].long()
        misses, errors = found.points[rows, sides] - batch["points"], found.point_errors[rows, sides]
        across, along = length(misses[..., :2]), misses[..., 2] - misses[..., 2].mean(1, keepdim=True)
        projection = 10 * across + 0.2 * error_likelihood(across, errors[..., 0])
        depth = (10 * along.abs() + 0.2 * error_likelihood(along, errors[..., 1])).mean(1)
        return {
            "projection": projection.mean(),
            "depth": depth.mean(),
            "bones": 4 * (misses - misses[:, PARENTS]).abs().sum(2).mean(),
            "side": 0.5 * smoothed_binary_entropy(found.points_right, batch["right"]).mean(),
        }

    cache = FeatureCache(folder / "features", make, samples, device)
    return fit(head, losses, BATCH, dict.fromkeys(head.parameters(), 1.0), schedule, folder / "head.safetensors")
