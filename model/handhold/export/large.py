"""Write the large model's bundle: its heads, their graphs, and a graph that points into the backbone's own file."""

import shutil
from functools import partial
from pathlib import Path

from handhold.bundle.backbone import backbone_file
from handhold.bundle.manifest import BACKBONE_GRAPH, CONFIG_FILE, WEIGHTS_FILE, graph_name, staged_bundle
from handhold.export.onnx_graphs import write_graph, write_graphs
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.large.backbone import load_backbone
from handhold.modeling.large.graphs import GRAPHS, example_inputs, load_large, run_backbone
from handhold.modeling.large.heads import LargeNetwork
from handhold.modeling.registry import LARGE
from handhold.modeling.weights import packed
from handhold.pipeline.config import PipelineConfig

LEAST_PACKED = 10_000  # weights. No layer of a head sees pixels, so smaller ones than usual bear the rounding


def export_large(network: LargeNetwork, progress: Progress, config: PipelineConfig, output: Path) -> None:
    weights, name = backbone_file(), graph_name(BACKBONE_GRAPH)
    with staged_bundle(output, LARGE.name, progress.samples) as folder:
        config.save(folder / CONFIG_FILE)
        state = packed(checkpoint.halved(network.state_dict(prefix="network.")), LEAST_PACKED)
        checkpoint.save(folder / WEIGHTS_FILE, state, progress)
        write_graphs(load_large(folder / WEIGHTS_FILE), GRAPHS, example_inputs, folder / WEIGHTS_FILE)
        backbone, examples = load_backbone(weights), [example_inputs(size)[BACKBONE_GRAPH] for size in (2, 1)]
        write_graph(backbone, partial(run_backbone, backbone), examples, weights.with_name(name), weights)
        shutil.move(weights.with_name(name), folder / name)  # It can be checked only beside its weights.
