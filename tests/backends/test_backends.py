"""Which runtime and device run a bundle. No GPU is needed: the tests play the part of ONNX Runtime's GPU wheel."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

from handhold import ModelError
from handhold.backends import open_backend
from handhold.backends.batches import Rounds
from handhold.backends.onnx import CPU, CUDA, BoundGraph
from handhold.bundle.manifest import BATCH, Bundle


@pytest.fixture
def bundle(tmp_path):
    """Its one graph negates."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, 2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    (tmp_path / "negate.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "weights.safetensors").touch()
    return Bundle.seal(tmp_path, "compact", 1, ["negate.onnx", "weights.safetensors"])


@pytest.fixture
def pytorch(monkeypatch):
    backend = SimpleNamespace(name="torch")
    monkeypatch.setattr("handhold.backends.torch.TorchBackend", lambda *_: backend)
    return backend


@pytest.fixture
def no_card(monkeypatch):
    """The GPU wheel on a driver without a device. ONNX Runtime's own Python layer, with its fallback, still runs."""
    create = onnxruntime.InferenceSession._create_inference_session

    def without_cuda(session, providers, *rest):
        session._fallback_providers = [CPU]
        if CUDA in providers:
            raise RuntimeError("no CUDA-capable device is detected")
        create(session, providers, *rest)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn"))
    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", without_cuda)


def test_without_a_card_the_cpu_runs_with_a_warning_and_nothing_is_printed(bundle, no_card, capsys, caplog):
    backend = open_backend(bundle, "auto", "auto")
    assert (backend.name, backend.device, capsys.readouterr().out) == ("onnx", "cpu", "")
    assert "Falling back to the CPU" in caplog.text and "no CUDA-capable device" in caplog.text


def test_pytorch_stands_in_where_onnx_runtime_cannot_use_cuda(bundle, no_card, pytorch, caplog):
    with pytest.raises(ModelError, match="no CUDA-capable device"):
        open_backend(bundle, "onnx", "cuda")
    assert open_backend(bundle, "auto", "cuda") is pytorch
    assert "Falling back to PyTorch" in caplog.text


def test_a_graph_that_does_not_load_is_an_error_and_no_reason_to_fall_back(bundle, pytorch):
    bundle.graph_file("negate").write_bytes(b"not a graph")
    with pytest.raises(ModelError, match=r"cannot load .*negate\.onnx"):
        open_backend(bundle, "auto", "cpu")


def test_only_a_refused_capture_runs_without_a_cuda_graph(bundle, monkeypatch, caplog):
    real, errors = onnxruntime.InferenceSession, ["This session cannot use the graph capture feature", "out of memory"]

    def failing_first(*arguments, **keywords):
        if errors:
            raise RuntimeError(errors.pop())
        return real(*arguments, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", failing_first)
    with pytest.raises(ModelError, match="out of memory"):
        BoundGraph(bundle.graph_file("negate"), "cpu")
    assert BoundGraph(bundle.graph_file("negate"), "cpu").start([{"x": np.ones(2, np.float32)}])()[0]["y"].sum() == -2
    assert "without a CUDA graph" in caplog.text


def test_the_thread_that_records_a_graph_replays_it_for_every_caller(bundle, monkeypatch):
    run, threads = onnxruntime.InferenceSession.run_with_iobinding, set()

    def watched(*arguments):
        threads.add(threading.current_thread())
        run(*arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", watched)
    rounds = Rounds({"negate": BoundGraph(bundle.graph_file("negate"), "cpu")})
    batches = [np.arange(2 * rows, dtype=np.float32).reshape(rows, 2) + rows for rows in range(1, 20)]
    with ThreadPoolExecutor(4) as callers:
        answers = callers.map(lambda batch: rounds.run([("negate", {"x": x}) for x in batch]), batches)
        for batch, outputs in zip(batches, answers, strict=True):
            np.testing.assert_array_equal([output["y"] for output in outputs], -batch)
    assert len(threads) == 1


def test_float32_in_pytorch_on_cuda_is_not_tf32(bundle, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("synchronize", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    for loader in ("load_network", "load_detection"):
        monkeypatch.setattr(f"handhold.modeling.compact.graphs.{loader}", lambda _: torch.nn.Identity())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.backends.cuda.matmul.allow_tf32 = True  # off is its default, and monkeypatch cannot restore it
    assert open_backend(bundle, "torch", "cuda").device == "cuda"
    assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
