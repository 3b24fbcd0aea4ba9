"""Give messages their turn: in order within a key, and only so many at once."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import dropwhile, islice
from typing import Generic, Protocol, TypeVar

from .tasks import Tasks

# Handlers that never wait would otherwise keep heartbeats and timers from running.
_LONGEST_BURST = 0.005
# A heartbeat takes several rounds of the loop. So after a handler has blocked it for this long,
# the next one starts only after a rest.
_BLOCKED, _REST = 0.1, 0.01
# How long the slots are first left to empty for a message that must run alone.
_FIRST_PATIENCE = 1.0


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
        self._parked: dict[T, bool] = {}  # and whether it has kept its key
        self.parked_count = 0  # with those that wait behind them
        self._suspects: OrderedDict[T, None] = OrderedDict()  # ready, and must run alone
        self._alone: T | None = None
        self._outlasters: set[T] = set()  # running for longer than the suspects' patience
        self._patience = _FIRST_PATIENCE
        self._patience_timer: asyncio.TimerHandle | None = None
        self._will_start = False
        self._burst_ends: float | None = None
        self._yielding = 0

    @property
    def busy_count(self) -> int:
        """How many messages are running, or ready to."""
        return len(self._ready) + len(self._suspects) + len(self._in_slots)

    @property
    def ready_count(self) -> int:
        """How many messages wait only for a slot."""
        return len(self._ready)

    def add(self, message: T) -> bool:
        """False if it has to wait for its key."""
        if message.key is not None:
            lane = self._by_key.setdefault(message.key, OrderedDict())
            lane[message] = None
            if len(lane) > 1:
                self.parked_count += next(iter(lane)) in self._parked
                return False
        self._queue(message)
        return True

    def free_slot(self, message: T) -> None:
        self._in_slots.discard(message)
        self._outlasters.discard(message)
        if self._alone is message:
            self._alone = None
        self._start_soon()

    def park(self, message: T, keeps_key: bool) -> None:
        """For a long wait, during which a worker should fetch other messages in its place."""
        self.free_slot(message)
        if not keeps_key:
            self._leave_lane(message)
        self._parked[message] = keeps_key
        self.parked_count += self._weight(message)

    def resume(self, message: T) -> None:
        if self._unpark(message):
            self._queue(message)
        else:
            self.add(message)

    def remove(self, message: T) -> None:
        if message not in self._in_slots:
            self._ready.pop(message, None)
            self._suspects.pop(message, None)
        self.free_slot(message)
        if self._unpark(message):
            self._leave_lane(message)

    def behind(self, message: T) -> Iterator[T]:
        lane = self._by_key.get(message.key, ())
        return islice(dropwhile(lambda each: each is not message, lane), 1, None)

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

    def _weight(self, message: T) -> int:
        has_lane = self._parked[message] and message.key is not None
        return len(self._by_key[message.key]) if has_lane else 1

    def _unpark(self, message: T) -> bool:
        """Whether it is in its key's lane."""
        if message not in self._parked:
            return True
        self.parked_count -= self._weight(message)
        return self._parked.pop(message)

    def _leave_lane(self, message: T) -> None:
        if message.key is not None:
            lane = self._by_key[message.key]
            holder = next(iter(lane))
            del lane[message]
            if not lane:
                del self._by_key[message.key]
            elif holder is message:
                self._queue(next(iter(lane)))
            else:
                self.parked_count -= holder in self._parked

    def _queue(self, message: T) -> None:
        (self._suspects if message.runs_alone else self._ready)[message] = None
        self._start_soon()

    def _end_burst(self, has_rested: bool = False) -> None:
        if not has_rested and time.monotonic() > (self._burst_ends or 0) + _BLOCKED:
            self._tasks.loop.call_later(_REST, self._end_burst, True)
        else:
            self._burst_ends = None

    def _start_soon(self) -> None:
        # From the loop, so that no message is started inside another one's task.
        if not self._will_start and (self._ready or self._suspects):
            self._will_start = True
            self._tasks.loop.call_soon(self._tasks.guard, self._start_ready)

    def _start_ready(self) -> None:
        self._will_start = False
        in_slots = self._in_slots
        while len(in_slots) < self._concurrency and not (self._alone or self._yielding):
            queue = self._suspects if self._suspects and not self._outlasters else self._ready
            if not queue:
                return None
            if self.is_burst_over(time.monotonic()):
                return self._start_soon()
            if queue is self._suspects and not self._empty_the_slots():
                return None
            message, _ = queue.popitem(last=False)
            self._alone = message if message.runs_alone else None
            in_slots.add(message)
            message.start()
        return None

    def _empty_the_slots(self) -> bool:
        """Whether they are empty. One slow handler must not keep all the others idle, so after a
        while work goes on until that one has finished, and the next try waits twice as long.
        """
        if self._in_slots:
            loop, timer = self._tasks.loop, self._patience_timer
            self._patience_timer = timer or loop.call_later(self._patience, self._step_aside)
            return False
        if self._patience_timer:
            self._patience_timer.cancel()
        self._patience, self._patience_timer = _FIRST_PATIENCE, None
        return True

    def _step_aside(self) -> None:
        self._outlasters = set(self._in_slots)
        self._patience, self._patience_timer = 2 * self._patience, None
        self._start_soon()
