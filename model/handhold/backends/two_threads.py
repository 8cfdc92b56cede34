"""Share a list of work between the calling thread and one helper."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class TwoThreads:
    """The caller works too, so a busy or slow helper delays nothing that it has not begun."""

    def __init__(self) -> None:
        self._helper = ThreadPoolExecutor(1, "handhold-helper")

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        results: dict[int, Result] = {}
        queue = enumerate(items)

        def work() -> None:
            try:
                for row, item in queue:
                    results[row] = function(item)
            finally:
                deque(queue, maxlen=0)  # after a failure, leave the other thread nothing to begin

        helping = self._helper.submit(work)
        try:
            work()
        finally:
            if not helping.cancel():
                helping.result()
        return [results[row] for row in range(len(items))]
