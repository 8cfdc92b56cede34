from contextlib import ExitStack

import pytest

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
