"""A running app: it owns the lifespans, engine, clients and every task, and fails as one."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from ..app.errors import ServiceError
from ..app.lifespan import Lifespan
from ..app.manifest import Manifest
from ..app.signatures import Function
from ..app.text import describe
from ..codec.decoding import Decoder
from ..engine.attempts import Crew
from ..engine.clock import Clock
from ..engine.dedupe import DedupeStore
from ..engine.intake import Intake
from ..engine.invoke import Invoker
from ..engine.lanes import Lanes
from ..engine.lifecycle import Lifecycle, Parts
from ..engine.outages import Outages
from ..engine.tasks import Tasks
from ..engine.values import Delivery, Readings, Verdict
from ..engine.watchdog import CLEANUP_SECONDS, Watchdog

log = logging.getLogger("eventsource_fn")

States = Mapping[Lifespan | None, Any]  # None is the key for handlers that have no lifespan

# A test's stand-ins for lifespans and providers. A handler's own `app.dispatch` finds them too.
stand_ins: ContextVar[States | None] = ContextVar("eventsource_fn_stand_ins", default=None)
overrides: ContextVar[Mapping[Function, Function] | None] = ContextVar(
    "eventsource_fn_overrides", default=None
)
keeps_rates = ContextVar("eventsource_fn_keeps_rates", default=True)  # not in a test


class Service:
    """Make it on the event loop that it is to run on."""

    def __init__(
        self,
        concurrency: int,
        clock: Clock | None = None,
        on_failure: Callable[[], object] = lambda: None,
    ) -> None:
        self.tasks = Tasks(self._fail)
        self.lanes: Lanes[Lifecycle] = Lanes(concurrency, self.tasks)
        self.watchdog = Watchdog(concurrency, self.tasks)
        self._outages = Outages()
        self._clock = clock or Clock()
        self._on_failure = on_failure
        self.manifest: Manifest | None = None  # of the app, while it is up
        self.backlog: int | None = None  # in the broker, if a worker has asked it
        self._parts: Parts | None = None
        self._intakes: WeakSet[Intake] = WeakSet()
        self._lifespans: dict[Lifespan, None] = {}
        self._clients = AsyncExitStack()
        self._failure: asyncio.Future[None] | None = None  # raises the cause, once that is known

    @property
    def is_idle(self) -> bool:
        """Nothing is running or ready to run; retries may be waiting."""
        return not self.lanes.busy_count

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def readings(self) -> Readings | None:
        """None unless the app is up. Safe to call from another thread."""
        if not (manifest := self.manifest):
            return None
        down = {it.name: self._outages.is_failing(it.name) for it in manifest.handlers_and_jobs}
        in_hand = sum(len(intake.unsettled) for intake in self._live_intakes())
        return Readings(manifest.name, in_hand, self.backlog, down)

    def own(self, close: Callable[[], Awaitable[object]]) -> None:
        """Have a client closed with the service, before those that were added earlier."""
        self._clients.push_async_callback(close)

    async def start(self, manifest: Manifest, store: DedupeStore | None) -> None:
        """Does nothing while the app is up. After a failure, it enters the lifespans again."""
        if manifest is self.manifest:
            return
        if failure := self._failure:
            await asyncio.wait([failure])
            if failure is self._failure:
                self._failure = None
                cause = None if failure.cancelled() else failure.exception()
                log.error("starting again after a failure", exc_info=cause)
        decoder, states = Decoder(manifest), dict(stand_ins.get() or {})
        for lifespan in manifest.lifespans:
            if lifespan not in states:
                self._lifespans[lifespan] = None
                states[lifespan] = await lifespan.enter(self._lose_lifespan)
        await self.raise_failure()
        invoker = Invoker(manifest, states, overrides.get() or {}, store, self.watchdog, self.tasks)
        gates, admission = _waiting_rooms(manifest, self.tasks)
        crew = Crew(invoker, self.lanes, self.watchdog, self._outages, self.tasks, gates)
        self._parts = Parts(manifest, decoder, crew, self._clock, admission)
        self.manifest = manifest

    def submit(self, intake: Intake, deliveries: Iterable[Delivery]) -> list[Lifecycle]:
        assert self._parts, "the service has not started"
        self._intakes.add(intake)
        if intake.telemetry:
            intake.telemetry.services.add(self)
        return [Lifecycle(delivery, intake, self._parts) for delivery in deliveries]

    async def run(
        self, intake: Intake, deliveries: Iterable[Delivery], cleanup: float = CLEANUP_SECONDS
    ) -> list[Verdict]:
        """The last verdict of each delivery, within `cleanup` seconds of the intake's deadline."""
        messages = self.submit(intake, deliveries)
        await intake.settle_within(intake.deadline - time.monotonic(), cleanup)
        await self.raise_failure(intake.deadline - time.monotonic())
        return [message.verdict for message in messages if message.verdict]

    async def stop(self, grace: float) -> None:
        """Start nothing more, and give what is running `grace` seconds."""
        self._hold_all(even_if_running=not grace)
        await asyncio.gather(*(it.settle_within(grace, CLEANUP_SECONDS) for it in self._intakes))

    async def raise_failure(self, within: float = math.inf) -> None:
        """A dying lifespan raises its cause only once it has exited, which may take too long."""
        if failure := self._failure:
            await asyncio.wait([failure], timeout=None if within == math.inf else within)
            if failure.done() and not failure.cancelled():
                failure.result()
            raise ServiceError("the app's lifespan ended while the app was running")

    async def close(self) -> None:
        """The lifespans go last, so that no handler or task outlives what they opened."""
        async with AsyncExitStack() as stack:
            for lifespan in self._lifespans:
                stack.push_async_callback(lifespan.leave, self._lose_lifespan)
            stack.push_async_exit(self._clients)
            await self.stop(0)
            self.watchdog.close()
            await self.tasks.close(CLEANUP_SECONDS)

    def _live_intakes(self) -> list[Intake]:
        while True:
            with suppress(RuntimeError):  # The loop's thread has added one meanwhile.
                return list(self._intakes)

    def _fail(self, error: Exception) -> None:
        if self._failure:
            return log.debug("a further failure: %s", describe(error))
        failure = self.tasks.loop.create_future()
        failure.set_exception(error)
        self._fail_with(failure)

    def _lose_lifespan(self, exited: asyncio.Future[None]) -> Awaitable[None]:
        """The lifespan awaits the result, so handlers clean up with their state still open."""
        if not self._failure:
            self._fail_with(exited)
        return self.stop(0)

    def _fail_with(self, failure: asyncio.Future[None]) -> None:
        self._failure = failure
        self._hold_all(even_if_running=True)
        self._on_failure()

    def _hold_all(self, *, even_if_running: bool) -> None:
        self.manifest = None
        if self._parts:
            self._parts.is_stopping = True
        for intake in list(self._intakes):
            intake.hold_all(even_if_running=even_if_running)


def _waiting_rooms(manifest: Manifest, tasks: Tasks) -> tuple[dict[str, Any], Any]:
    """The gates, and the class that takes a message through them and through its batches."""
    limited = [it for it in manifest.handlers if it.concurrency or it.rate]
    if not limited and not any(it.batch for it in manifest.handlers):
        return {}, None
    from ..engine.admission import Admission
    from ..engine.gates import Gate

    return {it.name: Gate(it, tasks, keeps_rates.get()) for it in limited}, Admission
