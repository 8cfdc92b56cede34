"""A count of something scarce that requests hold. For use on one event loop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._released = asyncio.Event()

    @property
    def full(self) -> bool:
        return self.used >= self.limit

    @contextmanager
    def hold(self, amount: int = 1) -> Iterator[None]:
        """Count `amount` as used, even beyond the limit: callers look at `full` or await `room` first."""
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
            self._released.set()

    async def room(self) -> None:
        while self.full:
            self._released.clear()
            await self._released.wait()
