"""Fine-tune the compact network: labelled frames become scenes, and take the same steps as rendered ones."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import WEIGHTS_FILE, shipped_folder
from handhold.bundle.templates import Template
from handhold.errors import ModelError
from handhold.modeling.compact.network import load_network
from handhold.pipeline.crops import Circle, Picture
from handhold.synthetic.scenes.layout import GRASP, THINGS, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.parts import FIRST_THING, HAND, NOTHING
from handhold.synthetic.scenes.render import SCENE_SIZE, Scenes, render
from handhold.training import checkpoint
from handhold.training.batches import Batch, draw_batch
from handhold.training.crops import on_plane
from handhold.training.epochs.grasp_frames import GraspFrame
from handhold.training.epochs.meshes import HAND_VERTICES, Meshes
from handhold.training.epochs.plan import EpochPlan
from handhold.training.objective import Objective
from handhold.training.preview import save_preview
from handhold.training.start import set_training
from handhold.training.step import Step

RATE = 0.1  # of the rate that trains it from the start
MARGINS = (1.0, 1.7)  # a scene's half side, in radii of the hand and the object together


def as_scenes(grasps: list[GraspFrame], meshes: Meshes, patch_centres: Tensor) -> Scenes:
    """Each frame as a camera that looks at its grasp would see it. Pixel labels are drawn from the meshes."""
    rows = []
    for grasp, margin in zip(grasps, torch.empty(len(grasps)).uniform_(*MARGINS).tolist(), strict=True):
        picture = Picture(grasp.frame.image, grasp.frame.intrinsics)
        view = picture.view_of(Circle.around(picture.project(np.vstack([grasp.points, grasp.object_vertices]))), margin)
        solids = (grasp.points @ view.rotation.T, view.rotation @ grasp.rotation, view.rotation @ grasp.translation)
        rows.append((picture.crop(view, SCENE_SIZE), grasp.frame.side == "left", grasp.number, view.tan, *solids))
    image, left, number, *floats = (
        torch.tensor(np.stack(c), device=patch_centres.device) for c in zip(*rows, strict=True)
    )
    tan, points, rotation, translation = (tensor.float() for tensor in floats)

    both = torch.cat([points[:, 21:], meshes.posed(number, rotation, translation)], 1)
    pixels = (on_plane(both) / tan[:, None, None] + 1) * (SCENE_SIZE / 2) - 0.5
    seen = meshes.seen_vertices(pixels, both[..., 2:], number, SCENE_SIZE)
    part = torch.where(seen >= HAND_VERTICES, FIRST_THING, torch.where(seen >= 0, HAND, NOTHING))
    patches = torch.cdist(meshes.vertices[number], patch_centres[number]).argmin(2)
    patch = patches.gather(1, (seen - HAND_VERTICES).clamp(min=0).flatten(1)).view_as(seen)
    return Scenes(
        image.permute(0, 3, 1, 2),
        torch.stack([part, patch], 1).byte(),
        torch.stack([(part == label).float().mean((1, 2)) for label in (HAND, FIRST_THING)], 1),
        tan,
        torch.full_like(number, GRASP),
        left,
        points[:, 21:],
        points[:, :21],
        *(torch.stack([thing] * THINGS, 1) for thing in (number, rotation, translation)),  # only the first is drawn
    )


class CompactLearner:
    _batch: Batch

    def __init__(self, plan: EpochPlan, hand: HandModel, templates: dict[str, Template], library: Library) -> None:
        if library.names != list(templates):
            raise ModelError(f"The objects in {plan.material} are not the model's. Build the material again.")
        network = load_network((plan.start_from or shipped_folder()) / WEIGHTS_FILE)
        objective = Objective(network, torch.tensor(hand.faces).long(), ablation=False).to(library.device)
        set_training(objective)
        self._library, self._step = library, Step(objective)
        self._meshes = Meshes(hand, list(templates.values())).to(library.device)
        self._saved: dict[str, Tensor] = {}

    def learn(self, frames: list[GraspFrame], scenes: int, rate: float) -> dict[str, Tensor]:
        library, step = self._library, self._step
        parts = [as_scenes(frames, self._meshes, step.objective.network.object.patch_centres)] if frames else []
        parts += [render(library, lay_out(library, scenes))] if scenes else []
        joined = Scenes(*map(torch.cat, zip(*(part.tensors() for part in parts), strict=True)))
        self._batch = draw_batch(joined, library, len(frames) + scenes)
        if self._saved:
            step(self._batch)  # makes the optimizers' state
            for name, tensor in step.state().items():
                tensor.copy_(self._saved[name])
            self._saved = {}
        step.rate.fill_(RATE * rate)
        values = step(self._batch)
        return dict(zip(step.names, values, strict=True))

    def weights(self) -> dict[str, Tensor]:
        return checkpoint.halved(self._step.objective.state_dict())

    def state(self) -> dict[str, Tensor]:
        return self._step.state()

    def restore(self, state: dict[str, Tensor]) -> None:
        self._saved = state

    def preview(self, path: Path) -> None:
        save_preview(self._step.objective.network.eval(), self._batch, path)
        set_training(self._step.objective)
