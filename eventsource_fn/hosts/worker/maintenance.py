"""What a worker does now and then beside consuming. A failure here stops nothing."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from ... import brokers
from ...app.errors import BrokerError
from ...brokers.port import Settings, Trims
from ..service import Service

log = logging.getLogger("eventsource_fn")

_COUNT_SECONDS = 5.0


async def keep_counting(settings: Settings, service: Service) -> None:
    """On a connection of its own, so that a slow answer holds up no acknowledgement."""
    inspector = brokers.make_inspector(settings)
    service.own(inspector.close)

    async def count() -> None:
        backlog, readings = await inspector.backlog(), service.readings()
        service.backlog = backlog + (
            readings.in_hand if readings and not inspector.sees_in_hand else 0
        )

    await _repeat(count, _COUNT_SECONDS, "the backlog's metric stands still")


async def keep_trimming(consumer: Trims, retention: float) -> None:
    every = min(max(retention / 10, 1), 60)
    await _repeat(lambda: consumer.trim(retention), every, "nothing is trimmed for now")


async def _repeat(step: Callable[[], Awaitable[None]], every: float, effect: str) -> None:
    is_failing = False
    while True:
        began = time.monotonic()
        try:
            await step()
            is_failing = False
        except BrokerError as error:
            log.log(logging.DEBUG if is_failing else logging.WARNING, "%s: %s", effect, error)
            is_failing = True
        # It keeps the broker busy for a tenth of the time at most.
        await asyncio.sleep(every if is_failing else max(every, 9 * (time.monotonic() - began)))
