"""Deliver events without leaving the process: `app.dispatch` and `InMemoryEventBus`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from . import telemetry
from .dedupe import MemoryStore
from .encoding import encode
from .engine import Engine
from .events import Event
from .feed import Feed, Publish
from .messages import MEMORY, Delivery, Source, raise_unless_done
from .policy import NO_RETRIES

if TYPE_CHECKING:
    from .app import App

_DIRECT = Source(system="memory", name="direct")

_in_handler = ContextVar("eventsource_fn_in_handler", default=False)


class InProcess:
    def __init__(self, app: App) -> None:
        self._app = app
        self._store = MemoryStore()
        self._engine: tuple[asyncio.AbstractEventLoop, Engine] | None = None

    def reset(self) -> None:
        self._engine = None

    async def dispatch(self, event: Event, publish: Publish | None) -> None:
        engine = await self._start()
        feed = _feed(_DIRECT, publish)
        raise_unless_done(await engine.run(feed, _deliveries([event])))

    async def publish(self, events: Sequence[Event]) -> None:
        engine = await self._start()

        async def emit(*emitted: Event) -> None:
            # Not awaited: an emitted event may need the key that its cause still holds.
            with _publishing(emitted) as deliveries:
                engine.submit(feed, deliveries)

        feed = _feed(MEMORY, emit)
        with _publishing(events) as deliveries:
            await engine.run(feed, deliveries)

    async def _start(self) -> Engine:
        if _in_handler.get():
            # The shared engine would make this call wait for its own caller's key or slot.
            return await self._app.start(store=self._store)
        loop = asyncio.get_running_loop()
        if not self._engine or self._engine[0] is not loop:
            engine = await self._app.start(store=self._store)
            if not self._engine or self._engine[0] is not loop:
                self._engine = loop, engine
        return self._engine[1]


class InMemoryEventBus:
    """Runs an app's handlers in this process. Failures are logged, never raised or retried."""

    def __init__(self, app: App) -> None:
        self._app = app

    async def publish(self, *events: Event) -> None:
        """Returns when these events, and those that their handlers emit, have been handled."""
        await self._app.in_process.publish(events)


def _feed(source: Source, publish: Publish | None) -> Feed:
    feed = Feed(source, NO_RETRIES, publish=publish)
    feed.context.run(_in_handler.set, True)
    return feed


@contextmanager
def _publishing(events: Sequence[Event]) -> Iterator[list[Delivery]]:
    deliveries = _deliveries(events)
    with telemetry.publishing(MEMORY.system, MEMORY.name, list(events)) as headers:
        for delivery in deliveries:
            delivery.headers = headers
        yield deliveries


def _deliveries(events: Sequence[Event]) -> list[Delivery]:
    for event in events:
        encode(event)  # What a broker's publisher would refuse is refused here too.
    return [Delivery(b"", event.event_id, event=event) for event in events]
