"""Lower precisions, the rewrites that make them, and as much of the GPU path as a CPU can run."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from handhold import InputError, ModelError, Predictor
from handhold.backends import open_backend
from handhold.backends.batches import Rounds
from handhold.backends.onnx import BoundGraph
from handhold.bundle.manifest import WEIGHTS_FILE, Bundle, shipped_folder
from handhold.export.deviation import distances
from handhold.export.editor import attributes
from handhold.export.onnx_graphs import write_graph
from handhold.export.quantization import quantize_bundle
from handhold.images import load_image
from handhold.modeling import checkpoint
from handhold.modeling.layers.mobile import InvertedResidual
from handhold_app.cli import app
from support.example import EXAMPLE

SHIPPED, IMAGE = Bundle.open(shipped_folder()), load_image(EXAMPLE)
VIEWS = [np.rot90(IMAGE[edge:, : len(IMAGE) - edge], turn).copy() for edge in (0, 9, 20) for turn in range(4)]


def lower(model, precision):
    try:
        return Predictor(model, "onnx", "cpu", precision=precision)
    except ModelError as error:
        assert "VNNI" in str(error)
        pytest.skip("this CPU's 8-bit sums overflow")


@pytest.mark.parametrize(("precision", "limit_mm"), [("float16", 1), ("int8", 4)])
@pytest.mark.slow
def test_the_shipped_precisions_stay_near_float32(precision, limit_mm):
    found = distances(Predictor().predict(VIEWS), lower(None, precision).predict(VIEWS))
    assert found.renamed == 0
    assert 0 < np.median(found.joints) < limit_mm and np.median(found.objects) < limit_mm


@pytest.mark.slow
def test_quantize_adds_precisions_and_reports_their_deviation(tmp_path):
    plain = shutil.copytree(SHIPPED.folder, tmp_path / "plain")
    Bundle.seal(plain, "compact", 1, [name for name in SHIPPED.manifest.files if name.count(".") == 1])
    with pytest.raises(ModelError, match="handhold quantize"):
        Predictor(plain, precision="int8")
    paths = [tmp_path / f"{number}.png" for number in range(len(VIEWS))]
    for path, view in zip(paths, VIEWS, strict=True):
        Image.fromarray(view).save(path)
    result = CliRunner().invoke(app, list(map(str, ["quantize", plain, *paths, "-o", tmp_path / "lower"])))
    assert "| float16 on " in result.stdout
    found = distances(Predictor().predict(VIEWS), lower(tmp_path / "lower", "int8").predict(VIEWS))
    assert "| int8 on cpu | 3 |" in result.stdout and 0 < np.median(found.joints) < 4


@pytest.mark.parametrize("images", [VIEWS[:3], [0 * IMAGE] * 10], ids=["few", "blank"])
@pytest.mark.slow
def test_images_that_cannot_calibrate_are_refused(tmp_path, images):
    with pytest.raises(InputError, match="images of grasps"):
        quantize_bundle(SHIPPED, images, tmp_path / "lower")
    assert not (tmp_path / "lower").exists()


def exported(folder, network, function, shape):
    """The nodes of the graph, once it has given PyTorch's results."""
    network(3 + torch.randn(8, *shape))  # gives the norms something to do
    checkpoint.save(folder / WEIGHTS_FILE, network.eval().state_dict(prefix="network."), checkpoint.Progress())
    examples, path = [{"x": torch.randn(batch, *shape)} for batch in (2, 1, 3)], folder / "graph.onnx"
    assert (
        write_graph(network, lambda given: function(network(given["x"])), examples, path, folder / WEIGHTS_FILE) < 1e-5
    )
    assert path.stat().st_size < 20_000
    return onnx.load(path, load_external_data=False).graph.node


@pytest.mark.slow
def test_rewritten_layers_compute_the_same_and_store_no_weights(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.ConvTranspose2d(3, 5, 4, 2, 1), nn.BatchNorm2d(5), nn.ReLU(), nn.Flatten())
    network.extend([nn.Linear(5 * 6 * 8, 40), nn.BatchNorm1d(40)])
    kinds = [node.op_type for node in exported(tmp_path, network, lambda y: {"y": y}, (3, 3, 4))]
    assert "ConvTranspose" not in kinds and "BatchNormalization" not in kinds[kinds.index("Gemm") :]


@pytest.mark.slow
def test_the_means_of_a_transposed_convolution_are_taken_from_its_corners(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.ConvTranspose2d(3, 5, 4, 2, 1), nn.ReLU())
    nodes = exported(tmp_path, network, lambda y: {"across": y.mean(2), "down": y.mean(3)}, (3, 3, 4))
    assert [node.op_type for node in nodes].count("ReduceMean") == 8


@pytest.mark.slow
def test_channels_that_nothing_reads_are_left_out(tmp_path):
    torch.manual_seed(0)
    network = InvertedResidual(8, 64, 8, 3)
    network.layers[2].conv.weight.data[:, torch.randperm(64)[:40]] = 0
    nodes = exported(tmp_path, network, lambda y: {"y": y}, (8, 5, 5))
    assert [attributes(node)["group"] for node in nodes if node.op_type == "Conv"] == [1, 32, 1]


@pytest.mark.slow
def test_bound_buffers_answer_every_batch_size_with_that_batchs_results():
    graphs = {graph: BoundGraph(SHIPPED.graph_file(graph), "cpu") for graph in SHIPPED.graphs}

    class Bound:
        name, device, precision, lane = "onnx", "cpu", "float32", None

        run = Rounds(graphs).run

    bound, expected = Predictor(backend=Bound()), Predictor().predict(VIEWS)
    for rows in ([0], [1], [2, 3, 4], [5, 6, 7, 8, 9], [*range(12), *range(7)]):
        found = distances([expected[row] for row in rows], bound.run([bound.prepare(VIEWS[row]) for row in rows]))
        assert found.renamed == 0 and max(found.joints + found.objects) < 0.05


def test_pytorch_refuses_a_precision_that_it_would_ignore():
    with pytest.raises(ModelError, match="float32 or float16"):
        open_backend(SHIPPED, "torch", "cpu", "int8")
