"""Deliver events without leaving the process: `app.dispatch` and `InMemoryEventBus`."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ..app.application import CanPublish
from ..app.events import Event
from ..app.manifest import Manifest
from ..app.models import own_object
from ..codec.encoding import Outgoing, encode
from ..delivery.values import MEMORY, Delivery, Publish, Source, Verdict, raise_unless_done
from ..engine import telemetry
from ..engine.binding import Callbacks
from ..stores.memory import MemoryStore
from .service import Service, overrides, stand_ins

_DIRECT = Source(system="memory", name="direct", retries=False)

_in_handler = ContextVar("eventsource_fn_in_handler", default=False)


class InProcess:
    def __init__(self, describe: Callable[[], Manifest]) -> None:
        self._describe = describe
        self._store = MemoryStore()
        self._services: dict[asyncio.AbstractEventLoop, Service] = {}
        self._users: Counter[Service | None] = Counter()  # calls, and one for being in `_services`

    async def dispatch(self, event: Event, publisher: CanPublish | None) -> None:
        publish = _publish_of(publisher) if publisher else None
        raise_unless_done(await self._run(_DIRECT, _deliveries([event]), publish))

    async def publish(self, events: Sequence[Event]) -> None:
        with _publishing(events) as deliveries:
            await self._run(MEMORY, deliveries, None)

    async def close(self) -> None:
        """If calls are under way, the last of them does this when it ends."""
        loop = asyncio.get_running_loop()
        if service := self._services.pop(loop, None):
            await self._release(service)

    async def _run(
        self, source: Source, deliveries: list[Delivery], publish: Publish | None
    ) -> list[Verdict]:
        async def deliver_here(emitted: Sequence[Outgoing]) -> None:
            # Not awaited: an emitted event may need the key that its cause still holds.
            with _publishing([each.event for each in emitted]) as more:
                service.engine.submit(binding, more)

        manifest = self._describe()
        # On the shared service, a call from one of its handlers would wait for its own caller's
        # key or slot, and a test's stand-ins for the lifespan would outlast the test.
        is_faked = stand_ins.get() is not None or overrides.get()
        shared = None if is_faked else self._shared()
        service = Service(self._store) if shared is None or _in_handler.get() else shared
        self._users[service] += 1
        try:
            if shared and shared is not service:
                await shared.start(manifest)  # It keeps the lifespans open afterwards.
            await service.start(manifest)
            callbacks = Callbacks(publish=deliver_here if source.shared else publish)
            binding = service.bind(source, callbacks, is_worker=False)
            binding.context.run(_in_handler.set, True)
            return await service.run(binding, deliveries)
        finally:
            await self._release(service)

    async def _release(self, service: Service) -> None:
        self._users[service] -= 1
        if not self._users[service]:
            del self._users[service]
            await service.close()

    def _shared(self) -> Service:
        loop = asyncio.get_running_loop()
        if loop not in self._services:
            for ended in [each for each in list(self._services) if each.is_closed()]:
                del self._users[self._services.pop(ended, None)]
            self._services[loop] = service = Service(self._store)
            self._users[service] = 1
        return self._services[loop]


def _publish_of(publisher: CanPublish) -> Publish:
    # A user's object may have no field for the id that `emit` gave it. Our `Publisher` takes the
    # object in its wrapper, which has that id; any other publisher gets the bare object.
    is_ours = getattr(publisher, "_keeps_envelopes", False)
    return lambda emitted: publisher.publish(
        *(each.event if is_ours else own_object(each.event) for each in emitted)
    )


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
