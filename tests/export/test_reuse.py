"""A traced graph is used again for new weights, and never for another computation."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from handhold.export import onnx_graphs, reuse

X = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self, gain=2.0, offset=0.0, stride=1):
        super().__init__()
        self.first, self.second, self.gain = nn.Conv2d(3, 3, 1, stride), nn.Conv2d(3, 3, 1), gain
        self.register_buffer("offset", torch.full((3, 1, 1), offset), persistent=False)

    def forward(self, inputs):
        return {"y": self.gain * self.second(self.first(inputs["x"])) + self.offset}


def fingerprint(network, function=None, stored="F32", x=X):
    weights = network.state_dict(keep_vars=True)
    with torch.no_grad():
        return reuse.fingerprint(function or network, {"x": x}, weights, {name: {"dtype": stored} for name in weights})


def test_the_fingerprint_ignores_values_of_weights_and_inputs_and_nothing_else():
    network, pruned = Network(), Network()
    pruned.second.weight.data[:, 1] = 0
    assert fingerprint(network) == fingerprint(Network(), x=X + 1)
    changed = [
        fingerprint(network),
        fingerprint(Network(gain=2.0001)),
        fingerprint(Network(offset=1e-6)),
        fingerprint(Network(stride=2)),
        fingerprint(pruned),
        fingerprint(network, stored="F16"),
        fingerprint(network, x=X[..., :3]),
        fingerprint(network, lambda inputs: {"z": network(inputs)["y"]}),
        fingerprint(network, lambda inputs: {"y": 2.0 * network.first(network.second(inputs["x"])) + network.offset}),
    ]
    assert len(set(changed)) == len(changed)


@pytest.mark.slow
def test_a_second_export_reads_its_own_weights_without_tracing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    for name in ("first", "second, with a longer header"):
        network, weights = Network(), tmp_path / f"{name}.safetensors"
        save_file(network.state_dict(prefix="network."), weights, {"note": name})
        examples = [{"x": X}, {"x": X[:1]}]
        assert onnx_graphs.write_graph(network, network.forward, examples, tmp_path / "graph.onnx", weights) < 1e-5
        monkeypatch.delattr(torch.onnx, "export", raising=False)
