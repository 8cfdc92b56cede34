"""Contestants take turns on the same images, so that a slow spell of the machine hits all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from handhold.markdown import markdown

T = TypeVar("T")
Contestant = Callable[[Path], float]  # gives the seconds that it needed for an image
TURN = 10  # images


def timed(read: Callable[[Path], T], work: Callable[[T], object]) -> Contestant:
    """Times `work`, and not `read`."""

    def run(path: Path) -> float:
        given = read(path)
        start = time.perf_counter()
        work(given)
        return time.perf_counter() - start

    return run


def race(entries: Mapping[str, Contestant], images: Sequence[Path]) -> str:
    """A table. Ratios are to the first entry's median."""
    times: dict[str, list[float]] = {name: [] for name in entries}
    for start in range(0, len(images), TURN):
        for name, contestant in entries.items():
            contestant(images[start])  # warms the caches
            times[name] += [1000 * contestant(path) for path in images[start : start + TURN]]
    first = np.median(next(iter(times.values())))
    rows = [
        (name, len(ms), f"{np.median(ms):.1f}", f"{np.percentile(ms, 99):.1f}", f"{np.median(ms) / first:.2f}")
        for name, ms in times.items()
    ]
    return markdown(["What", "n", "Median, ms", "p99, ms", "Ratio"], rows)
