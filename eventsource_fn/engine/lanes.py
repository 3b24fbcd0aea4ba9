"""Give messages their turn: in order within a key, and only so many at once."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar

from .tasks import Tasks

# Handlers that never wait would otherwise keep heartbeats and timers from running.
_LONGEST_BURST = 0.005


class Startable(Protocol):
    key: Hashable | None
    runs_alone: bool

    def start(self) -> None: ...


T = TypeVar("T", bound=Startable)


class Lanes(Generic[T]):
    """A message holds its key from `add` to `remove`, and a slot from its start to `free_slot`."""

    def __init__(self, concurrency: int, tasks: Tasks) -> None:
        self._concurrency = concurrency
        self._tasks = tasks
        self._ready: OrderedDict[T, None] = OrderedDict()
        self._in_slots: set[T] = set()
        self._by_key: dict[Hashable, OrderedDict[T, None]] = {}  # the first one holds the key
        self._alone: T | None = None
        self._will_start = False
        self._burst_ends: float | None = None
        self._yielding = 0

    @property
    def is_idle(self) -> bool:
        return not self._ready and not self._in_slots

    def add(self, message: T) -> bool:
        """False if it has to wait for its key."""
        if message.key is not None:
            lane = self._by_key.setdefault(message.key, OrderedDict())
            lane[message] = None
            if len(lane) > 1:
                return False
        self.queue(message)
        return True

    def queue(self, message: T) -> None:
        """Start a message that holds its key, once there is a slot."""
        self._ready[message] = None
        self._start_soon()

    def free_slot(self, message: T) -> None:
        self._in_slots.discard(message)
        if self._alone is message:
            self._alone = None
        self._start_soon()

    def remove(self, message: T) -> None:
        self._ready.pop(message, None)
        self.free_slot(message)
        if message.key is not None:
            lane = self._by_key[message.key]
            held_the_key = next(iter(lane)) is message
            del lane[message]
            if not lane:
                del self._by_key[message.key]
            elif held_the_key:
                self.queue(next(iter(lane)))

    def behind(self, message: T) -> list[T]:
        return list(self._by_key.get(message.key, ()))[1:]

    def is_burst_over(self, now: float) -> bool:
        """Whether handlers have had this round of the event loop for long enough."""
        if self._burst_ends is None:
            self._burst_ends = now + _LONGEST_BURST
            self._tasks.loop.call_soon(self._end_burst)
        return now > self._burst_ends

    async def next_burst(self) -> None:
        """For a task that was created within a burst, but gets to run only after it."""
        self._yielding += 1
        try:
            while self.is_burst_over(time.monotonic()):
                await asyncio.sleep(0)
        finally:
            self._yielding -= 1
            self._start_soon()

    def _end_burst(self) -> None:
        self._burst_ends = None

    def _start_soon(self) -> None:
        # From the loop, so that no message is started inside another one's task.
        if self._ready and not self._will_start:
            self._will_start = True
            self._tasks.loop.call_soon(self._tasks.guard, self._start_ready)

    def _start_ready(self) -> None:
        self._will_start = False
        ready, in_slots = self._ready, self._in_slots
        while ready and len(in_slots) < self._concurrency and not (self._alone or self._yielding):
            if self.is_burst_over(time.monotonic()):
                return self._start_soon()
            message = next(iter(ready))
            if message.runs_alone:
                if in_slots:
                    return
                self._alone = message
            del ready[message]
            in_slots.add(message)
            message.start()
