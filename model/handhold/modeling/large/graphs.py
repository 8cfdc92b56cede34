"""The large network as serving sees it: named arrays in, named arrays out, batch first."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from handhold.bundle.backbone import backbone_file
from handhold.bundle.manifest import BACKBONE_GRAPH, WEIGHTS_FILE, Bundle
from handhold.modeling.compact import graphs as compact
from handhold.modeling.compact.graphs import Named, as_image, example_image
from handhold.modeling.large.backbone import TAPS, WIDTH, Backbone, load_backbone
from handhold.modeling.large.config import CELLS, INPUT_SIZE
from handhold.modeling.large.heads import LargeNetwork
from handhold.modeling.weights import read_weights


def run_backbone(backbone: Backbone, inputs: Named) -> Named:
    return {"tokens": backbone(as_image(inputs["image"]))}


def _detect(network: LargeNetwork, inputs: Named) -> Named:
    return dict(zip(("maps", "masks"), network.detector(inputs["tokens"]), strict=True))


def _hand(network: LargeNetwork, inputs: Named) -> Named:
    rough = network.hand(inputs["tokens"], inputs["tan"])[0]._asdict()
    return {name: value for name, value in rough.items() if name not in ("features", "summary")}


def _shape(network: LargeNetwork, inputs: Named) -> Named:
    return dict(zip(("held", "maps"), network.shape(inputs["tokens"]), strict=True))


GRAPHS: dict[str, Callable[[LargeNetwork, Named], Named]] = {
    "large_detect": _detect,
    "large_hand": _hand,
    "large_shape": _shape,
}


def load_large(weights: Path) -> LargeNetwork:
    network = LargeNetwork()
    network.load_state_dict(read_weights(weights))
    return network.eval()


def load_graphs(bundle: Bundle) -> tuple[list[nn.Module], dict[str, Callable[[Named], Named]]]:
    """The networks of the bundle and of its base, and the function that stands for each graph."""
    networks, graphs = compact.load_graphs(bundle.base)
    backbone, heads = load_backbone(backbone_file()), load_large(bundle.folder / WEIGHTS_FILE)
    graphs |= {name: partial(run, heads) for name, run in GRAPHS.items()}
    return [*networks, backbone, heads], graphs | {BACKBONE_GRAPH: partial(run_backbone, backbone)}


def example_inputs(batch: int) -> dict[str, Named]:
    """Seeded inputs for the backbone and for each of `GRAPHS`."""
    generator = torch.Generator().manual_seed(batch)
    tokens = {"tokens": torch.randn(batch, CELLS, CELLS, len(TAPS) * WIDTH, generator=generator)}
    return {
        BACKBONE_GRAPH: {"image": example_image(INPUT_SIZE, batch, generator)},
        "large_detect": tokens,
        "large_hand": tokens | {"tan": torch.linspace(0.1, 0.3, batch)},
        "large_shape": tokens,
    }
