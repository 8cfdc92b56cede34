"""The weights that a run starts from, and the meshes that it keeps."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE
from handhold.bundle.templates import Template, load_templates, save_templates
from handhold.errors import ModelError
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.network import GEOMETRY
from handhold.modeling.large.heads import is_large_state
from handhold.modeling.paper.network import is_paper_state
from handhold.modeling.registry import COMPACT, model_spec

_log = logging.getLogger(__name__)


def starting_weights(folder: Path, config: str, file: str = WEIGHTS_FILE) -> tuple[dict[str, Tensor], Progress]:
    """The weights of a bundle or run, which must be of the network that is to be trained."""
    state, progress = checkpoint.load(folder / file)
    if is_paper_state(state) != model_spec(config).full_network or is_large_state(state):
        raise ModelError(f"The weights in {folder} are not of the {config} network. Change --config.")
    return state, progress


def start_from(folder: Path, model: nn.Module) -> Progress:
    """Load the learnt tensors of a compact network. Layers that `folder` lacks keep their values, with a warning."""
    saved, earlier = starting_weights(folder, COMPACT.name)
    ours = {name: value for name, value in model.state_dict().items() if not name.endswith(GEOMETRY)}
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
    model.load_state_dict(shared, strict=False)
    return Progress(samples=earlier.samples)


def load_meshes(folder: Path, names: Sequence[str] | None = None) -> tuple[HandModel, dict[str, Template]]:
    """The hand in `folder`, and its objects: all of them, or `names` in that order."""
    templates = load_templates(folder / OBJECTS_FILE)
    if missing := [name for name in names or () if name not in templates]:
        raise ModelError(
            f"{folder} has no mesh of {', '.join(missing)}. Give the --meshes that the material was given."
        )
    return HandModel.load(folder / HAND_FILE), {name: templates[name] for name in names or templates}


def keep_meshes(run: Path, hand: HandModel, templates: Mapping[str, Template]) -> None:
    """Write them where `export` and `--start-from` look for them, each in one step."""
    run.mkdir(parents=True, exist_ok=True)
    partial = run / "partial.npz"
    save_templates(partial, templates)
    partial.replace(run / OBJECTS_FILE)
    hand.save(partial)  # last, since it is the sign that a folder has its meshes
    partial.replace(run / HAND_FILE)
