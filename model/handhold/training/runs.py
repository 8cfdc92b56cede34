"""What every training loop does with its run: load the right weights, keep the meshes, and never save a wreck."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE
from handhold.bundle.templates import Template, load_templates, save_templates
from handhold.errors import ModelError
from handhold.modeling.compact.network import GEOMETRY
from handhold.modeling.paper.network import is_paper_state
from handhold.training import checkpoint
from handhold.training.checkpoint import CHECKPOINT_FILE, Progress
from handhold.training.objective import FIGURES, Terms

LOG_FILE = "log.jsonl"
JUDGED_STEPS = 20  # the latest ones, most of which must be sane: one degenerate scene must not end a run
BLOW_UP = 10.0  # times an error's first value
LOST_MM = 100.0  # an error that has blown up is also larger than this
MESH_TOLERANCE = 1e-5  # metres, and the joint regressor's weights

_log = logging.getLogger(__name__)


def starting_weights(folder: Path, config: Literal["compact", "paper"]) -> tuple[dict[str, Tensor], Progress]:
    """The weights of a bundle or run, which must be of the network that is to be trained."""
    state, progress = checkpoint.load(folder / WEIGHTS_FILE)
    if is_paper_state(state) != (config == "paper"):
        raise ModelError(f"The weights in {folder} are not of the {config} network. Change --config.")
    return state, progress


def start_from(folder: Path, objective: nn.Module) -> Progress:
    """Load the learnt tensors of a compact network. Layers that `folder` lacks keep their values, with a warning."""
    saved, earlier = starting_weights(folder, "compact")
    ours = {name: value for name, value in objective.state_dict().items() if not name.endswith(GEOMETRY)}
    shared = {name: saved[name] for name in ours if name in saved}
    if not shared:
        raise ModelError(f"None of the weights in {folder} belong to this network. Give another --start-from.")
    if misfits := [name for name, value in shared.items() if value.shape != ours[name].shape]:
        raise ModelError(
            f"{len(misfits)} tensors in {folder} have another shape, such as {misfits[0]}. "
            "Start from a model with as many objects as the material has."
        )
    if missing := [name for name in ours if name not in saved]:
        _log.warning("%s lacks %d tensors, such as %s. They start untrained.", folder, len(missing), missing[0])
    objective.load_state_dict(shared, strict=False)
    return Progress(samples=earlier.samples)


def load_meshes(folder: Path, names: Sequence[str] | None = None) -> tuple[HandModel, dict[str, Template]]:
    """The hand in `folder`, and its objects: all of them, or `names` in that order."""
    templates = load_templates(folder / OBJECTS_FILE)
    if missing := [name for name in names or () if name not in templates]:
        raise ModelError(
            f"{folder} has no mesh of {', '.join(missing)}. Give the --meshes that the material was given."
        )
    return HandModel.load(folder / HAND_FILE), {name: templates[name] for name in names or templates}


def check_meshes(run: Path, state: Mapping[str, Tensor], hand: HandModel, templates: Sequence[Template]) -> None:
    """Refuse meshes other than those that `state`, the compact network's tensors in `run`, was trained with."""
    for name, given in {"regressor": hand.regressor, "templates": np.stack([t.vertices for t in templates])}.items():
        trained = state[f"network.grasp.{name}"].numpy()
        if trained.shape != given.shape or not np.allclose(trained, given, atol=MESH_TOLERANCE):
            raise ModelError(f"{run} was trained with other meshes. Give the --meshes that it began with.")


def keep_meshes(run: Path, hand: HandModel, templates: Mapping[str, Template]) -> None:
    """Write them where `export` and `--start-from` look for them, each in one step."""
    run.mkdir(parents=True, exist_ok=True)
    partial = run / "partial.npz"
    save_templates(partial, templates)
    partial.replace(run / OBJECTS_FILE)
    hand.save(partial)  # last, since it is the sign that a folder has its meshes
    partial.replace(run / HAND_FILE)


class Monitor:
    """Collects each step's losses and figures, and tells when a run has diverged. Only `check` waits for a GPU."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        self._first: dict[str, float] = {}

    def add(self, terms: Terms) -> None:
        for name, value in terms.items():
            self._values[name].append(value.detach())

    def check(self, weights: Mapping[str, Tensor], step: int) -> dict[str, float]:
        """The mean of each term's finite values since the last call. Raises `ModelError` if the run has diverged."""
        series = {name: torch.stack(values).float().cpu() for name, values in self._values.items()}
        self._values.clear()
        signs = [f"{name} is {values[-1]:.4g}" for name, values in series.items() if self._blown_up(name, values)]
        signs += [f"{name} is not finite" for name, value in weights.items() if not value.isfinite().all()]
        if signs:
            raise ModelError(
                f"Training diverged by step {step}: {signs[0]}. Nothing of that was saved. "
                "Run it again with a lower rate, which resumes from the last save if there is one."
            )
        return {name: round(values[values.isfinite()].mean().item(), 4) for name, values in series.items()}

    def _blown_up(self, name: str, values: Tensor) -> bool:
        if name.endswith("_mm") and len(measured := values[values > 0]):  # 0 when a batch has nothing to measure
            self._first.setdefault(name, measured[0].item())
        limit = max(BLOW_UP * self._first.get(name, math.inf), LOST_MM)
        return bool((values[-JUDGED_STEPS:].abs() < limit).float().mean() < 0.5)


def save_run(
    run: Path, monitor: Monitor, state: dict[str, Tensor], weights: dict[str, Tensor], progress: Progress
) -> dict[str, float]:
    """Replace the checkpoint and the weights unless they have diverged, log the terms, and return the figures."""
    means = monitor.check(state | weights, progress.steps)
    checkpoint.save(run / CHECKPOINT_FILE, state, progress)
    checkpoint.save(run / WEIGHTS_FILE, weights, progress)
    with (run / LOG_FILE).open("a") as log:
        log.write(json.dumps(vars(progress) | means) + "\n")
    return {name: round(value, 1) for name, value in means.items() if name.endswith(FIGURES)}
