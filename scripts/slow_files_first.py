"""A pytest plugin for `scripts/test`, whose workers take one file at a time.

A long file that starts last leaves the other worker idle, so those with the most slow tests go first.
"""

from collections import Counter

import pytest


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    slow_tests = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow_tests[item.path])
