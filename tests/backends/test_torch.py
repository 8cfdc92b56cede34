"""The tuned PyTorch path, on a CPU. All of it runs there but the streams and the recording."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from handhold import Predictor
from handhold.backends import WatchedBackend, open_backend
from handhold.backends.torch import TorchNetworks
from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.modeling.compact.graphs import load_graphs
from handhold.modeling.paper.config import PAPER, RELEASED, SIZE
from handhold.modeling.paper.network import PaperNetwork
from support.example import EXAMPLE

SHIPPED = Bundle.open(shipped_folder())


@pytest.fixture(scope="module")
def real_requests():
    """One for each graph that a named and an unnamed thing need, and ONNX Runtime's answers."""
    asked, exact = {}, open_backend(SHIPPED, "onnx", "cpu")
    predictor = Predictor(backend=WatchedBackend(exact, lambda requests, _: asked.update(requests)))
    for name in ("auto", "unknown"):
        predictor.predict(EXAMPLE, object=name)
    return list(asked.items()), exact.run(list(asked.items()))


def test_each_request_gets_its_own_answer_in_rounds_of_any_size_and_keeps_it():
    functions = {
        "scale": lambda inputs: {"y": inputs["bytes"] * inputs["gain"][:, None], "next": inputs["number"] + 1},
        "turn": lambda inputs: {"y": inputs["matrix"].mT},
    }
    backend, dice, rounds = TorchNetworks([], functions, "cpu", "float32"), np.random.default_rng(0), []
    for count in (1, 3, 40, 2):
        scales = [
            {"bytes": dice.integers(0, 255, 3, np.uint8), "gain": np.array(row, np.float32), "number": np.array(row)}
            for row in range(count)
        ]
        turns = [{"matrix": dice.random((2, 3), np.float32)} for _ in range(count)]
        requests = [
            request for pair in zip(scales, turns, strict=True) for request in zip(functions, pair, strict=True)
        ]
        rounds.append((scales, turns, backend.run(requests)))
    for scales, turns, outputs in rounds:
        for given, found in zip(scales, outputs[::2], strict=True):
            assert (found["y"] == given["bytes"] * given["gain"]).all() and found["next"] == given["number"] + 1
        assert all((found["y"] == given["matrix"].T).all() for given, found in zip(turns, outputs[1::2], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("float16", 0.05)])
def test_every_graph_gives_what_onnx_runtime_gives(real_requests, precision, tolerance):
    requests, expected = real_requests
    for exact, found in zip(expected, open_backend(SHIPPED, "torch", "cpu", precision).run(requests), strict=True):
        for name, array in exact.items():
            assert found[name].dtype == array.dtype
            np.testing.assert_allclose(found[name], array, atol=tolerance * max(1, np.abs(array).max()), err_msg=name)


@pytest.mark.parametrize("config", [PAPER, RELEASED], ids=lambda config: config.name)
def test_folding_the_papers_norms_changes_no_output(config):
    torch.manual_seed(0)
    network = PaperNetwork(replace(config, width=4), *(torch.randint(n, (1, n, 3)) for n in (778, 1000))).eval()
    norms = torch.nn.BatchNorm1d | torch.nn.BatchNorm2d
    for norm in [module for module in network.modules() if isinstance(module, norms)]:
        for tensor in (norm.weight, norm.running_mean, norm.running_var):
            tensor.data.uniform_(0.5, 1)
    tuned, image = copy.deepcopy(network), torch.randint(255, (1, SIZE, SIZE, 3), dtype=torch.uint8)
    backend = TorchNetworks([tuned], {"paper": tuned.serve}, "cpu", "float32")
    (found,) = backend.run([("paper", {"image": image[0].numpy(), "number": np.array(0)})])
    assert not any(isinstance(module, norms) for module in tuned.hand_encoder.modules())
    for name, exact in network.serve({"image": image, "number": torch.tensor([0])}).items():
        np.testing.assert_allclose(found[name], exact[0].detach(), atol=1e-3, rtol=1e-3, err_msg=name)


class _OnlyOnTheDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), f"{operation} reads the host's memory"
        return operation(*args, **(kwargs or {}))


@pytest.mark.slow
def test_every_graph_can_be_recorded(real_requests):
    """A CUDA graph can neither copy from the host nor read a value. A `meta` tensor has no values to read."""
    networks, functions = load_graphs(SHIPPED)
    torch.nn.ModuleList(networks).to("meta")
    for graph, sample in real_requests[0]:
        inputs = {name: torch.tensor(array, device="meta")[None] for name, array in sample.items()}
        with torch.no_grad(), _OnlyOnTheDevice(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # which `meta` does not have
            assert all(output.is_meta for output in functions[graph](inputs).values())
