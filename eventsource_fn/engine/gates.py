"""Keep a handler within its own `concurrency` and `rate`."""

from __future__ import annotations

import asyncio
import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable

from ..app.handlers import Handler
from .tasks import Tasks


class Gate:
    """First come, first served. A pass counts against the rate from when it is granted, since its
    holder may still have to wait for a slot, and several could then start together.
    """

    def __init__(self, handler: Handler, tasks: Tasks, keeps_rate: bool) -> None:
        self._tasks = tasks
        self._concurrency = handler.concurrency or math.inf
        rate: tuple[float, float] = handler.rate if handler.rate and keeps_rate else (math.inf, 0)
        self._count, self._seconds = rate
        self._passes: set[object] = set()
        self._unstarted: set[object] = set()
        self._starts: deque[float] = deque()  # within the last `_seconds`
        self._waiting: OrderedDict[object, Callable[[], object]] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def admits(self, who: object, wake: Callable[[], object]) -> bool:
        """If not, `wake` is called once `who` has a pass."""
        if who not in self._passes:
            if self._waiting or not self._has_room():
                self._waiting[who] = wake
                self._arm()
                return False
            self._grant(who)
        return True

    def start(self, who: object, calls: int = 1) -> None:
        self._unstarted.discard(who)
        self._starts.extend([time.monotonic()] * calls)
        self._arm()

    def leave(self, who: object) -> None:
        self._waiting.pop(who, None)
        self._passes.discard(who)
        self._unstarted.discard(who)
        self._let_in()

    def _has_room(self) -> bool:
        expired = time.monotonic() - self._seconds
        while self._starts and self._starts[0] <= expired:
            self._starts.popleft()
        is_in_rate = len(self._starts) + len(self._unstarted) < self._count
        return is_in_rate and len(self._passes) < self._concurrency

    def _grant(self, who: object) -> None:
        self._passes.add(who)
        self._unstarted.add(who)

    def _let_in(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._waiting and self._has_room():
            who, wake = self._waiting.popitem(last=False)
            self._grant(who)
            wake()
        self._arm()

    def _arm(self) -> None:
        if self._waiting and self._starts and not self._timer:
            delay = max(self._starts[0] + self._seconds - time.monotonic(), 0.001)
            self._timer = self._tasks.loop.call_later(delay, self._tasks.guard, self._let_in)
