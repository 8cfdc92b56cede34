"""Write the paper's network as a model bundle."""

from pathlib import Path

import torch
from torch.nn.functional import interpolate

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE, staged_bundle
from handhold.bundle.templates import Template, save_templates
from handhold.export.onnx_graphs import Named, write_graph
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.paper.config import SIZE
from handhold.modeling.paper.network import PaperNetwork


def _example(batch: int, objects: int) -> Named:
    coarse = torch.rand(batch, 3, 12, 12, generator=torch.Generator().manual_seed(batch))
    image = (255 * interpolate(coarse, SIZE, mode="bilinear")).byte().permute(0, 2, 3, 1).contiguous()
    return {"image": image, "number": torch.arange(batch) % objects}


def write_bundle(
    network: PaperNetwork, hand: HandModel, templates: list[Template], progress: Progress, output: Path
) -> float:
    """Write the bundle once ONNX Runtime agrees with PyTorch, and return their largest relative difference."""
    with staged_bundle(output, network.config.name, progress.samples) as folder:
        checkpoint.save(folder / WEIGHTS_FILE, network.state_dict(prefix="network."), progress)
        hand.save(folder / HAND_FILE)
        save_templates(folder / OBJECTS_FILE, templates)
        examples = [_example(batch, len(templates)) for batch in (2, 1, 3)]
        worst = write_graph(network, network.serve, examples, folder / "paper.onnx", folder / WEIGHTS_FILE)
    return worst
