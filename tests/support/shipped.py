"""The shipped model's graphs, opened once for all tests."""

from functools import cache

from handhold.backends import open_backend
from handhold.bundle.manifest import Bundle, shipped_folder


@cache
def shipped_backend():
    return open_backend(Bundle.open(shipped_folder()), "onnx", "cpu")
