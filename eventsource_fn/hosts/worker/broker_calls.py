"""A worker's calls to its broker, which ride out the broker's outages."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...app.errors import BrokerError, FatalBrokerError
from ...app.policy import backoff
from ...brokers.port import Consumer, TellsTypes

T = TypeVar("T")

log = logging.getLogger("eventsource_fn")

_MOST_KNOWN_TYPES = 1_000


class BrokerCalls:
    def __init__(self, consumer: Consumer) -> None:
        self.consumer = consumer
        self.is_down = False
        # When each type was asked for, and the answer.
        self._lookups: dict[str, tuple[float, bool]] = {}
        self._looking_up = asyncio.Lock()

    async def keep_extending(self) -> None:
        while self.consumer.extend_every < math.inf:
            await asyncio.sleep(self.consumer.extend_every)
            await self.until_it_works(self.consumer.extend)

    async def is_handled_elsewhere(self, event_type: str) -> bool:
        if not isinstance(consumer := self.consumer, TellsTypes):
            return False
        fresh_from = time.monotonic() - consumer.answers_last
        async with self._looking_up:
            requested_at, answer = self._lookups.get(event_type, (-math.inf, False))
            if requested_at < fresh_from:
                if len(self._lookups) >= _MOST_KNOWN_TYPES:
                    self._lookups.clear()
                requested_at = time.monotonic()
                answer = await self.until_it_works(lambda: consumer.is_handled(event_type))
                self._lookups[event_type] = requested_at, answer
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
