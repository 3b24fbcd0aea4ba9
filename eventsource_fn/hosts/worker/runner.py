"""Run an app as a worker: consume from a broker, and fire its schedules."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import datetime

import msgspec

from ... import brokers
from ...app.application import App, manifest_of
from ...app.errors import BrokerError, ConfigurationError
from ...app.events import tick_of
from ...brokers.port import (
    CONNECT_TIMEOUT,
    Consumer,
    DeadLetterWriter,
    Rebalances,
    Redelivers,
    Sender,
    TellsTypes,
    Trims,
)
from ...brokers.publisher import Publisher, batches, outlet_of, publish_with
from ...codec.encoding import Message
from ...engine.calls import Call
from ...engine.clock import Clock
from ...engine.decide import Rules
from ...engine.dedupe import DedupeStore
from ...engine.intake import Intake, Outlets
from ...engine.values import Delivery, HandlerResult, Publish, Readings, Source, Verdict
from ...stores import open_store
from ..service import Service
from .chores import keep_counting, keep_trimming
from .health import READY, Health
from .monitor import LoopMonitor
from .options import Options, policy_of, settings_of
from .pump import Pump
from .scheduler import WallClock, keep_schedule

log = logging.getLogger("eventsource_fn")

TICKS = Source(system="schedule", name="schedule", retry_in_place=True, logs_failures=True)

_LONGEST_BLOCK = 10.0
_LONGEST_BLOCK_AT_THE_START = 300.0  # A lifespan may well load a large file.
_LONGEST_FETCH = 300.0  # A client's own timeouts end any request long before.

# Gives the next messages to publish, once there are some, and none when there will be no more.
Feed = Callable[[], Awaitable[list[Message]]]


class Observer:
    """Hears what a runner does."""

    measure: Callable[[Call, HandlerResult], object] | None = None  # hears of every call

    def started(self, runner: Runner) -> None:
        pass

    def attempt(self, verdict: Verdict) -> None:
        pass

    def next_due(self, job: str, instant: datetime) -> None:
        pass


class Runner:
    def __init__(
        self,
        app: App,
        options: Options,
        observer: Observer | None = None,
        *,
        consumer: Consumer | None = None,
        store: DedupeStore | None = None,
        clock: Clock | None = None,
        wall_clock: WallClock | None = None,
    ) -> None:
        self.manifest = manifest_of(app)
        self.options = options
        self._app = app
        self._policy = policy_of(app, options)
        self._settings = settings_of(app, options)
        self.consumer = consumer or brokers.make_consumer(self._settings)
        self._store = store or open_store(self.manifest, options.dedupe_store)
        self._emit_to = (
            Publisher(options.emit_to, prefix=options.prefix) if options.emit_to else None
        )
        self._observer = observer or Observer()
        self._clock = clock
        self._wall_clock = wall_clock or WallClock()
        self._pump = Pump(self.consumer, lambda: self._service.lanes)
        self._running_ticks = 0
        self._stopping = asyncio.Event()
        self._monitor = LoopMonitor()
        self._phase = Health()
        self._is_being_fed = False
        if options.retention and not isinstance(self.consumer, Trims):
            raise ConfigurationError(
                "retention is for Redis: other brokers remove what is finished by themselves"
            )

    @property
    def dlq(self) -> str | None:
        return self.consumer.dlq if isinstance(self.consumer, DeadLetterWriter) else None

    def stop(self) -> None:
        """Take nothing new; finish and acknowledge what can be within the grace period."""
        self._stopping.set()

    def health(self) -> Health:
        """Safe to call from another thread. No outage is a reason to restart."""
        most = _LONGEST_BLOCK if self._phase is READY else _LONGEST_BLOCK_AT_THE_START
        if (blocked_for := self._monitor.blocked_for) > most:
            return Health(False, False, f"the event loop has been blocked for {blocked_for:.0f} s")
        if self._phase is not READY:
            return self._phase
        if self._service.has_failed:
            return Health(False, False, "the app has failed")
        if self._service.watchdog.is_out_of_threads:
            return Health(False, False, "handlers that ran out of time take up every thread")
        if self._stopping.is_set():
            return Health(problem="stopping")
        if self._pump.fetching_for > _LONGEST_FETCH:
            return Health(False, False, "the broker's client has neither answered nor failed")
        return Health(problem="the broker is away") if self._pump.is_down else READY

    def readings(self) -> Readings | None:
        return self._service.readings() if self._phase is READY else None

    async def run(self, messages: Iterable[Message] = (), feed: Feed | None = None) -> None:
        """Publish `messages`, then consume until stopped or, with `drain`, nothing is left."""
        self._service = service = Service(self._settings.concurrency, self._clock, self.stop)
        async with AsyncExitStack() as stack:
            stack.callback(setattr, self, "_phase", Health(False, False, "stopped"))
            stack.push_async_callback(self._app.close)  # for handlers that call `app.dispatch`
            stack.push_async_callback(service.close)
            if self._store:
                service.own(self._store.close)
            service.own(self._leave)
            service.tasks.start(self._monitor.run(service.watchdog.handler_of))
            if not await self._connect(self.consumer.subscribe):
                return
            if self.dlq in self.consumer.source.name.split(","):
                raise ConfigurationError(f"{self.dlq} cannot be both a source and the DLQ")
            if self.manifest.ordered and self.dlq and not self.consumer.source.ordered:
                log.warning("ordered=True has no effect on %s", self.consumer.source.name)
            if self._emit_to:
                service.own(self._emit_to.close)
                if not await self._connect(self._emit_to.__aenter__):
                    return
            publish = self._emit_target()
            service.tasks.start(self._pump.keep_renewing())
            if not await self._unless_stopped(service.start(self.manifest, self._store)):
                return await service.raise_failure()
            intake = self._intake(publish)
            # On Kafka this can take as long as a rebalance.
            if await self._unless_stopped(self._pump.until_it_works(self.consumer.join)):
                self._phase = READY
                self._observer.started(self)
            await self._send(batches(messages))
            if feed:
                self._is_being_fed = True
                service.tasks.start(self._keep_sending(feed))
            await self._work(intake)

    @property
    def _has_nothing_in_hand(self) -> bool:
        return self._pump.is_empty and not self._running_ticks and not self._is_being_fed

    async def _keep_sending(self, feed: Feed) -> None:
        while messages := await feed():
            await self._send_later(messages)
            self._pump.nudge()
        self._is_being_fed = False

    async def _send_later(self, messages: list[Message]) -> None:
        await self._pump.until_it_works(lambda: self.consumer.send(messages))

    async def _send(self, chunks: Iterator[list[Message]]) -> None:
        for chunk in chunks:
            if self._stopping.is_set():
                await self._service.raise_failure()
                raise BrokerError("stopped before every event was published")
            await self.consumer.send(chunk)

    def _rules(self) -> Rules:
        is_cut_off = isinstance(self.consumer, TellsTypes) and not self.consumer.can_tell
        return Rules.of(
            self.consumer.source,
            self._policy,
            is_worker=True,
            has_dlq=bool(self.dlq),
            keeps_unknown=self.manifest.keeps_unknown or is_cut_off,
        )

    def _intake(self, publish: Publish | None) -> Intake:
        consumer, pump = self.consumer, self._pump

        async def is_handled_elsewhere(event_type: str) -> bool:
            answer = await pump.is_handled_elsewhere(event_type)
            intake.rules = self._rules()  # The consumer's `can_tell` may have changed.
            return answer

        outlets = Outlets(
            report=self._report,
            measure=self._observer.measure,
            publish=publish,
            dead_letter=consumer.dead_letter if isinstance(consumer, DeadLetterWriter) else None,
            redeliver=consumer.redeliver if isinstance(consumer, Redelivers) else None,
            is_handled_elsewhere=is_handled_elsewhere,
            mark_alone=pump.mark_alone,
            on_wait=pump.nudge,
        )
        intake = Intake(self._rules(), outlets)

        async def give_up(deliveries: Sequence[Delivery]) -> None:
            await intake.give_up(deliveries, self.options.grace)
            await pump.flush()

        if isinstance(consumer, Rebalances):
            consumer.give_up = give_up
        return intake

    async def _connect(self, step: Callable[[], Awaitable[object]]) -> bool:
        if self.options.is_probed:
            return await self._unless_stopped(self._pump.until_it_works(step))
        await step()
        return True

    async def _unless_stopped(self, step: Awaitable[object]) -> bool:
        """False if the worker was stopped first."""
        trying = asyncio.ensure_future(step)
        try:
            while not trying.done() and not self._stopping.is_set():
                await asyncio.wait([trying], timeout=0.1)
            if trying.done():
                trying.result()
        finally:
            trying.cancel()
        return not self._stopping.is_set()

    async def _work(self, intake: Intake) -> None:
        pump, service, publish = self._pump, self._service, intake.outlets.publish
        consuming = service.tasks.start(self._consume(intake))
        self._start_chores(intake)
        service.tasks.start(pump.keep_acking())
        fire, announce = functools.partial(self._fire, publish), self._observer.next_due
        for job, schedule in self.manifest.schedules.items() if self.options.fires_jobs else ():
            service.tasks.start(keep_schedule(job, schedule, fire, announce, self._wall_clock))
        await self._stopping.wait()
        pump.nudge()
        await service.stop(self.options.grace)
        # Let the last read end. If it were cancelled, what it took could not be handed back.
        await asyncio.wait([consuming], timeout=2)
        with suppress(TimeoutError):
            await asyncio.wait_for(pump.flush(), CONNECT_TIMEOUT)
        await service.raise_failure()
        if self.options.drain and self.options.retention and isinstance(self.consumer, Trims):
            await self.consumer.trim(self.options.retention)

    def _start_chores(self, intake: Intake) -> None:
        service, options = self._service, self.options
        if intake.telemetry:
            intake.telemetry.services.add(service)
        if (options.is_probed or intake.telemetry) and options.broker not in brokers.EMULATIONS:
            service.tasks.start(keep_counting(self._settings, service))
        if options.retention and isinstance(self.consumer, Trims):
            service.tasks.start(keep_trimming(self.consumer, options.retention))

    async def _consume(self, intake: Intake) -> None:
        pump, is_drained = self._pump, self.consumer.is_drained
        while not self._stopping.is_set():
            # Judged before the fetch, since what finishes during it may have emitted more.
            was_idle, had_room = self._has_nothing_in_hand, pump.room
            if deliveries := await pump.fetch():
                self._service.submit(intake, deliveries)
                await asyncio.sleep(0)
            elif was_idle and self.options.drain and await pump.until_it_works(is_drained):
                self.stop()
            elif not had_room:
                await pump.changed(0.5)

    def _report(self, verdict: Verdict) -> None:
        self._pump.settle(verdict)
        self._observer.attempt(verdict)

    async def _fire(self, publish: Publish | None, job: str, due: datetime) -> None:
        if self._stopping.is_set():
            return
        rules = Rules.of(TICKS, self._policy, is_worker=True, has_dlq=False)
        observer = self._observer
        intake = Intake(
            rules, Outlets(report=observer.attempt, measure=observer.measure, publish=publish)
        )
        tick = tick_of(job, due)
        self._running_ticks += 1
        try:
            await self._service.run(intake, [Delivery(b"", tick.event_id, event=tick)])
        finally:
            self._running_ticks -= 1

    def _emit_target(self) -> Publish | None:
        if self._emit_to:
            return outlet_of(self._emit_to)
        if self.consumer.source.shared and not self.options.sources:
            return functools.partial(publish_with, self.consumer)
        return self._emit_target_beside_sources()

    def _emit_target_beside_sources(self) -> Publish | None:
        """Never one of the sources, which are someone else's."""
        if not self.consumer.source.shared:
            return None
        bus: Sender = brokers.make_sender(msgspec.structs.replace(self._settings, sources=()))
        self._service.own(bus.close)
        return functools.partial(publish_with, bus)

    async def _leave(self) -> None:
        try:
            await asyncio.wait_for(self.consumer.close(), 3 * CONNECT_TIMEOUT)
        except (BrokerError, TimeoutError) as error:
            log.warning("what was not acknowledged comes back later: %s", error)
