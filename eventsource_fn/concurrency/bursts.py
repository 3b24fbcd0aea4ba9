"""Keep handlers that never wait from starving the event loop of its heartbeats and timers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

_LONGEST_BURST = 0.005
# A heartbeat takes several rounds of the loop. So after a handler has blocked it for this long,
# the next one starts only after a rest.
_BLOCKED, _REST = 0.1, 0.01


class Bursts:
    """A burst is the handlers' share of one round of the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_caught_up: Callable[[], None]) -> None:
        self._loop, self._on_caught_up = loop, on_caught_up
        self._ends: float | None = None
        self.late_tasks = 0  # Nothing more should start until they have.

    def is_over(self, now: float) -> bool:
        if self._ends is None:
            self._ends = now + _LONGEST_BURST
            self._loop.call_soon(self._end)
        return now > self._ends

    async def next(self) -> float:
        """For a task that gets to run only after its burst. Returns the time of its turn."""
        self.late_tasks += 1
        try:
            while self.is_over(now := time.monotonic()):
                await asyncio.sleep(0)
            return now
        finally:
            self.late_tasks -= 1
            self._on_caught_up()

    def _end(self, has_rested: bool = False) -> None:
        if not has_rested and time.monotonic() > (self._ends or 0) + _BLOCKED:
            self._loop.call_later(_REST, self._end, True)
        else:
            self._ends = None
