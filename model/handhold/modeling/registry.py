"""The models that a bundle can hold, and what sets each apart. Ask here; never test a model's name.

Imports no PyTorch, so that serving with ONNX Runtime needs none.
"""

from dataclasses import dataclass

from handhold.errors import ModelError
from handhold.modeling.paper.config import PAPER, RELEASED


@dataclass(frozen=True)
class ModelSpec:
    name: str  # as a bundle's manifest has it
    module: str  # whose `load_graphs(bundle)` gives its PyTorch networks, and a function for each graph
    full_network: bool = False  # the paper's: it is trained by epochs, and the shipped model finds its crop and depth
    mano_topology: bool = False  # its bundle's hand has MANO's own faces
    raw_mesh: bool = False  # its own vertices are served, as published results need, and not the rig fitted to them
    on_backbone: bool = False  # its bundle holds only heads, whose answers are joined with the shipped model's
    extensible: bool = False  # objects can be added to it


COMPACT = ModelSpec("compact", "handhold.modeling.compact.graphs", extensible=True)
LARGE = ModelSpec("large", "handhold.modeling.large.graphs", on_backbone=True)
MODELS = {
    spec.name: spec
    for spec in (
        COMPACT,
        LARGE,
        ModelSpec(PAPER.name, "handhold.modeling.paper.network", full_network=True, raw_mesh=True),
        ModelSpec(
            RELEASED.name, "handhold.modeling.paper.network", full_network=True, mano_topology=True, raw_mesh=True
        ),
    )
}


def model_spec(name: str) -> ModelSpec:
    if name not in MODELS:
        raise ModelError(f"There is no model {name!r}; this handhold knows {', '.join(MODELS)}. Upgrade handhold.")
    return MODELS[name]
