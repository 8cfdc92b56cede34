from contextlib import ExitStack
from functools import cache

import pytest

from handhold.backends import onnx
from handhold.bundle.manifest import shipped_folder
from support.backbone_fixture import backbone  # noqa: F401
from support.fake_predictor import FakePredictor
from support.material_fixture import material  # noqa: F401
from support.serving import server_thread


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Making the training material takes seconds."""
    for item in items:
        if "material" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def shipped_graphs_load_once():
    """A hundred predictors would each take a second to load them, and a session keeps nothing between runs."""
    load = onnx._CpuSession
    kept = cache(load)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx, "_CpuSession", lambda path, n: (kept if path.parent == shipped_folder() else load)(path, n))
        yield


@pytest.fixture
def fake():
    return FakePredictor()


@pytest.fixture
def serve_fake(fake):
    """Starts a real server around `fake` with the given settings, and returns its client."""
    with ExitStack() as stack:

        def serve(**settings):
            client = stack.enter_context(server_thread(fake, **settings))
            stack.callback(fake.gate.set)
            if fake.gate.is_set():
                client.wait_until_ready()
            return client

        yield serve
