"""Where retry waits come from, so that an emulation can skip them."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable


class Clock:
    def call_later(self, delay: float, callback: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_later(delay, callback)

    def skip(self) -> bool:
        """Jump to the end of the next wait, if this clock can and there is one."""
        return False


class FastForward(Clock):
    """Keeps real time while there is work, and jumps when told that there is none."""

    def __init__(self) -> None:
        self._skipped = 0.0
        self._waits: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    def call_later(self, delay: float, callback: Callable[[], object]) -> None:
        wait = (self._now() + delay, next(self._order), callback)
        heapq.heappush(self._waits, wait)
        if self._waits[0] is wait:
            self._arm()

    def skip(self) -> bool:
        if not self._waits:
            return False
        self._skipped += max(self._waits[0][0] - self._now(), 0)
        self._fire()
        return True

    def _now(self) -> float:
        return time.monotonic() + self._skipped

    def _fire(self) -> None:
        while self._waits and self._waits[0][0] <= self._now() + 0.001:
            heapq.heappop(self._waits)[2]()
        self._arm()

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._waits:
            delay = self._waits[0][0] - self._now()
            self._timer = asyncio.get_running_loop().call_later(delay, self._fire)
