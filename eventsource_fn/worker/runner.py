"""Run an app as a worker: consume from a broker, and fire its schedules."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import datetime

import msgspec

from .. import brokers
from ..app.errors import BrokerError, ConfigurationError
from ..app.events import tick_of
from ..app.policy import RetryPolicy
from ..application import App, manifest_of
from ..brokers.port import (
    CONNECT_TIMEOUT,
    Consumer,
    DeadLetterWriter,
    Rebalances,
    Redelivers,
    Sender,
    Settings,
)
from ..client.publisher import Publisher, batches, publish_with
from ..codec.encoding import Message
from ..engine.clock import Clock
from ..engine.decide import Rules
from ..engine.dedupe import DedupeStore
from ..engine.intake import Intake, Outlets
from ..engine.values import Delivery, Publish, Source, Verdict
from ..service import Service
from ..stores import open_store
from .monitor import watch_the_loop
from .pump import Pump
from .scheduler import WallClock, keep_schedule

log = logging.getLogger("eventsource_fn")

TICKS = Source(system="schedule", name="schedule", retry_in_place=True, logs_failures=True)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """`run-local`'s flags. None leaves a setting to the app."""

    broker: str = "redis"
    drain: bool = False
    sources: tuple[str, ...] = ()
    dlq: str | None = None
    prefix: str | None = None
    group: str | None = None
    emit_to: str | None = None
    max_retries: int | None = None
    retry_delay: float | None = None
    outage_limit: float | None = None  # for a run that must end, None is 0
    concurrency: int | None = None
    pending_idle_ms: int = 60_000
    grace: float = 25.0
    dedupe_store: str | None = None


class Observer:
    """Hears what a runner does."""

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
        self._pump = Pump(self.consumer, lambda: self._service.parked_count)
        self._running_ticks = 0
        self._stopping = asyncio.Event()

    @property
    def dlq(self) -> str | None:
        return self.consumer.dlq if isinstance(self.consumer, DeadLetterWriter) else None

    def stop(self) -> None:
        """Take nothing new; finish and acknowledge what can be within the grace period."""
        self._stopping.set()

    async def run(self, messages: Iterable[Message] = ()) -> None:
        """Publish `messages`, then consume until stopped or, with `drain`, nothing is left."""
        self._service = service = Service(self._settings.concurrency, self._clock, self.stop)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._app.close)  # for handlers that call `app.dispatch`
            stack.push_async_callback(service.close)
            if self._store:
                service.own(self._store.close)
            service.own(self._leave)
            await self.consumer.subscribe()
            if self.dlq in self.consumer.source.name.split(","):
                raise ConfigurationError(f"{self.dlq} cannot be both a source and the DLQ")
            if self.manifest.ordered and self.dlq and not self.consumer.source.ordered:
                log.warning("ordered=True has no effect on %s", self.consumer.source.name)
            publish = await self._open_emit_target()
            service.tasks.start(self._pump.keep_renewing())
            await service.start(self.manifest, self._store)
            intake = self._intake(publish)
            if await self._join():
                self._observer.started(self)
            await self._send(batches(messages))
            await self._work(intake)

    @property
    def _has_nothing_in_hand(self) -> bool:
        return self._pump.is_empty and not self._running_ticks

    async def _send(self, chunks: Iterator[list[Message]]) -> None:
        for chunk in chunks:
            if self._stopping.is_set():
                await self._service.raise_failure()
                raise BrokerError("stopped before every event was published")
            await self.consumer.send(chunk)

    def _intake(self, publish: Publish | None) -> Intake:
        consumer, pump = self.consumer, self._pump
        outlets = Outlets(
            report=self._report,
            publish=publish,
            dead_letter=consumer.dead_letter if isinstance(consumer, DeadLetterWriter) else None,
            redeliver=consumer.redeliver if isinstance(consumer, Redelivers) else None,
            is_handled_elsewhere=pump.is_handled_elsewhere,
            mark_alone=pump.mark_alone,
            on_wait=pump.nudge,
        )
        rules = Rules.of(
            *(consumer.source, self._policy),
            is_worker=True,
            has_dlq=bool(self.dlq),
            keeps_unknown=self.manifest.keeps_unknown,
        )
        intake = Intake(rules, outlets)

        async def give_up(deliveries: Sequence[Delivery]) -> None:
            await intake.give_up(deliveries, self.options.grace)
            await pump.flush()

        if isinstance(consumer, Rebalances):
            consumer.give_up = give_up
        return intake

    async def _join(self) -> bool:
        """False if the worker was stopped first. On Kafka this can take as long as a rebalance."""
        joining = self._service.tasks.start(self._pump.until_it_works(self.consumer.join))
        while not joining.done() and not self._stopping.is_set():
            await asyncio.wait([joining], timeout=0.1)
        joining.cancel()
        return not self._stopping.is_set()

    async def _work(self, intake: Intake) -> None:
        pump, service, publish = self._pump, self._service, intake.outlets.publish
        consuming = service.tasks.start(self._consume(intake))
        service.tasks.start(watch_the_loop(service.watchdog.handler_of))
        service.tasks.start(pump.keep_acking())
        fire, announce = functools.partial(self._fire, publish), self._observer.next_due
        for job, schedule in self.manifest.schedules.items():
            service.tasks.start(keep_schedule(job, schedule, fire, announce, self._wall_clock))
        await self._stopping.wait()
        pump.nudge()
        await service.stop(self.options.grace)
        # Let the last read end. If it were cancelled, what it took could not be handed back.
        await asyncio.wait([consuming], timeout=2)
        with suppress(TimeoutError):
            await asyncio.wait_for(pump.flush(), CONNECT_TIMEOUT)
        await service.raise_failure()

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
        intake = Intake(rules, Outlets(report=self._observer.attempt, publish=publish))
        tick = tick_of(job, due)
        self._running_ticks += 1
        try:
            await self._service.run(intake, [Delivery(b"", tick.event_id, event=tick)])
        finally:
            self._running_ticks -= 1

    async def _open_emit_target(self) -> Publish | None:
        if self._emit_to:
            self._service.own(self._emit_to.close)
            return (await self._emit_to.__aenter__()).publish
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


def policy_of(app: App, options: Options) -> RetryPolicy:
    given = {
        name: getattr(options, name) for name in ("max_retries", "retry_delay", "outage_limit")
    }
    if options.outage_limit is None and (options.drain or options.broker in brokers.EMULATIONS):
        given["outage_limit"] = 0
    changes = {name: value for name, value in given.items() if value is not None}
    return msgspec.structs.replace(manifest_of(app).policy, **changes)


def settings_of(app: App, options: Options) -> Settings:
    return brokers.settings_for(
        options.broker,
        options.prefix,
        group=options.group or app.name,
        sources=tuple(dict.fromkeys(options.sources)),
        dlq=options.dlq,
        pending_idle_ms=options.pending_idle_ms,
        concurrency=options.concurrency or manifest_of(app).concurrency,
        retry_delays=frozenset(policy_of(app, options).delays()),
        ordered=manifest_of(app).ordered,
        types=manifest_of(app).handled_types,
    )
