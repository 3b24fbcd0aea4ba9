"""Move deliveries from a broker into the engine, and acknowledgements back."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from ...app.errors import BrokerError, FatalBrokerError
from ...app.policy import backoff
from ...brokers.port import (
    MOST_BYTES_IN_HAND,
    MOST_IN_HAND,
    Consumer,
    CountsCrashes,
    Leases,
    TellsTypes,
)
from ...engine.lanes import Lanes
from ...engine.values import DONE, Delivery, Verdict

T = TypeVar("T")

log = logging.getLogger("eventsource_fn")

_MOST_KNOWN_TYPES = 1_000


class Pump:
    """Bounds what is in hand, batches acknowledgements, and rides out outages."""

    def __init__(self, consumer: Consumer, lanes: Callable[[], Lanes[Any]]) -> None:
        self._lanes = lanes
        # When each type was asked for, and the answer.
        self._lookups: dict[str, tuple[float, bool]] = {}
        self._fetch_began = math.inf
        self._looking_up = asyncio.Lock()
        self._consumer = consumer
        self._sizes: dict[Delivery, int] = {}  # of everything fetched and not yet settled
        self._bytes = 0
        self._typical_size = 1
        self._acks: list[Delivery] = []
        self._unacked = 0  # finished, whether still in `_acks` or on their way
        self._has_acks = asyncio.Event()
        self._flushing = asyncio.Lock()
        self._changed = asyncio.Event()
        self.is_down = False

    @property
    def is_empty(self) -> bool:
        return not self._sizes

    @property
    def has_acks(self) -> bool:
        return self._unacked > 0

    @property
    def fetching_for(self) -> float:
        """Since the last try began, whether that has failed or not."""
        return max(time.monotonic() - self._fetch_began, 0)

    @property
    def room(self) -> int:
        """How many deliveries to ask for."""
        capacity, lanes = self._consumer.capacity, self._lanes()
        if 2 * lanes.ready_count > max(capacity, 2):
            return 0  # There is plenty to do, and a later fetch will be a larger one.
        # Those that wait in hand must not keep other events from being fetched.
        capacity = max(capacity, min(capacity + lanes.parked_count, MOST_IN_HAND))
        # Finished ones give up their places at once, so that a read and an ack travel together.
        by_count = capacity - len(self._sizes) + min(self._unacked, capacity)
        by_bytes = (MOST_BYTES_IN_HAND - self._bytes) // self._typical_size
        return max(min(by_count, by_bytes), 0 if self._sizes else 1)

    async def fetch(self) -> list[Delivery]:
        self._changed.clear()
        deliveries = await self.until_it_works(self._try_to_fetch)
        if deliveries:
            sizes = [len(delivery.body or b"") for delivery in deliveries]
            self._sizes.update(zip(deliveries, sizes, strict=True))
            self._bytes += sum(sizes)
            self._typical_size = max(sum(sizes) // len(sizes), 1)
        return deliveries

    def settle(self, verdict: Verdict) -> None:
        if verdict.outcome in DONE:
            if not self._acks:
                self._has_acks.set()
            self._acks.append(verdict.delivery)
            self._unacked += 1
        elif not verdict.is_in_place:
            self._forget([verdict.delivery])
        else:
            self.nudge()

    def nudge(self) -> None:
        self._changed.set()

    async def changed(self, timeout: float) -> None:
        """Wait until something has been settled since the last fetch began."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()

    async def keep_acking(self) -> None:
        # No timer: whatever finishes while one batch is on its way makes up the next.
        while True:
            await self._has_acks.wait()
            await self.flush()

    async def flush(self) -> None:
        async with self._flushing:
            self._has_acks.clear()
            batch, self._acks = self._acks, []
            try:
                if batch:
                    await self.until_it_works(lambda: self._consumer.ack(batch))
            except asyncio.CancelledError:
                self._acks = batch + self._acks
                raise
            self._unacked -= len(batch)
            self._forget(batch)

    async def keep_renewing(self) -> None:
        while isinstance(self._consumer, Leases):
            await asyncio.sleep(self._consumer.renew_every)
            await self.until_it_works(self._consumer.renew)

    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        if is_alone:
            await self.flush()  # A crash would otherwise count against those that have finished.
        if isinstance(consumer := self._consumer, CountsCrashes):
            await self.until_it_works(lambda: consumer.mark_alone(delivery, is_alone))

    async def is_handled_elsewhere(self, event_type: str) -> bool:
        if not isinstance(consumer := self._consumer, TellsTypes):
            return False
        fresh_from = time.monotonic() - consumer.answers_last
        async with self._looking_up:
            asked_at, answer = self._lookups.get(event_type, (-math.inf, False))
            if asked_at < fresh_from:
                if len(self._lookups) >= _MOST_KNOWN_TYPES:
                    self._lookups.clear()
                asked_at = time.monotonic()
                answer = await self.until_it_works(lambda: consumer.is_handled(event_type))
                self._lookups[event_type] = asked_at, answer
        return answer

    async def until_it_works(self, call: Callable[[], Awaitable[T]]) -> T:
        """An outage of the broker costs one log line, and its end another."""
        tries = 0
        is_reporter = False
        try:
            while True:
                try:
                    result = await call()
                except FatalBrokerError:
                    raise
                except BrokerError as error:
                    if not self.is_down:
                        log.warning("%s; trying again until it works", error)
                        self.is_down = is_reporter = True
                    tries += 1
                    await asyncio.sleep(backoff(tries, longest=5))
                else:
                    if is_reporter:
                        log.info("the broker is back")
                    return result
        finally:
            self.is_down = self.is_down and not is_reporter

    def _try_to_fetch(self) -> Awaitable[list[Delivery]]:
        self._fetch_began = time.monotonic()
        return self._consumer.fetch(self.room)

    def _forget(self, deliveries: list[Delivery]) -> None:
        sizes = self._sizes
        self._bytes -= sum([sizes.pop(delivery, 0) for delivery in deliveries])
        self._changed.set()
