"""Run an app as a worker: consume from a broker, and fire its schedules."""

from __future__ import annotations

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import datetime

import msgspec

from ... import brokers
from ...app.application import App
from ...app.errors import BrokerError, ConfigurationError
from ...app.events import tick_of
from ...brokers.port import (
    CONNECT_TIMEOUT,
    Consumer,
    DeadLetterWriter,
    Rebalances,
    Sender,
    TellsTypes,
    Trims,
)
from ...brokers.publisher import Publisher, batches, emitting_to, publish_with
from ...codec.encoding import Message
from ...concurrency.clock import Clock
from ...delivery.values import Delivery, Publish, Readings, Source, Verdict
from ...engine.binding import Binding, Callbacks
from ...engine.decide import CallResult
from ...engine.execution import Execution
from ...stores import open_store
from ...stores.port import Store
from ..service import Service
from .broker_calls import BrokerCalls
from .cron import WallClock, keep_schedule
from .health import READY, Health
from .maintenance import keep_counting, keep_trimming
from .monitor import LoopMonitor
from .options import Options
from .pump import Pump

log = logging.getLogger("eventsource_fn")

TICKS = Source(system="schedule", name="schedule", retry_in_place=True, logs_failures=True)

_LONGEST_BLOCK = 10.0
_LONGEST_BLOCK_AT_THE_START = 300.0  # A lifespan may well load a large file.
_LONGEST_FETCH = 300.0  # A client's own timeouts end any request long before.

# Gives the next messages to publish, once there are some, and none when there will be no more.
Feed = Callable[[], Awaitable[list[Message]]]


class Observer:
    """Hears what a runner does."""

    measure: Callable[[Execution, CallResult], object] | None = None  # hears of every run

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
        clock: Clock | None = None,
        wall_clock: WallClock | None = None,
    ) -> None:
        self.manifest = options.applied_to(app)
        self.options = options
        self._app = app
        self._settings = options.settings(self.manifest)
        self.consumer = consumer or brokers.make_consumer(self._settings)
        self._store = self._open_store()
        self._emit_to = (
            Publisher(options.emit_to, prefix=options.prefix) if options.emit_to else None
        )
        self._observer = observer or Observer()
        self._clock = clock
        self._wall_clock = wall_clock or WallClock()
        self._broker = BrokerCalls(self.consumer)
        self._running_ticks = 0
        self._stopping = asyncio.Event()
        self._monitor = LoopMonitor()
        self._phase = Health()
        self._is_being_fed = False
        self._retention = options.retention_seconds()
        if self._retention and not isinstance(self.consumer, Trims):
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
        if self._stopping.is_set():
            return Health(problem="stopping")
        if self._pump.fetching_for > _LONGEST_FETCH:
            return Health(False, False, "the broker's client has neither answered nor failed")
        return Health(problem="the broker is away") if self._broker.is_down else READY

    def readings(self) -> Readings | None:
        return self._service.readings() if self._phase is READY else None

    async def run(self, messages: Iterable[Message] = (), feed: Feed | None = None) -> None:
        """Publish `messages`, then consume until stopped or, with `drain`, nothing is left."""
        hang_limit = self.options.hang_limit(self.manifest)
        service = Service(
            self._store, clock=self._clock, hang_limit=hang_limit, on_failure=self.stop
        )
        self._service, self._pump = service, Pump(self._broker, service)
        async with AsyncExitStack() as stack:
            stack.callback(setattr, self, "_phase", Health(False, False, "stopped"))
            stack.push_async_callback(self._app.close)  # for handlers that call `app.dispatch`
            stack.push_async_callback(service.close)
            service.own(self._leave)
            service.tasks.start(self._monitor.run(service.engine.watchdog.handler_of))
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
            service.tasks.start(self._broker.keep_extending())
            if not await self._unless_stopped(service.start(self.manifest)):
                return await service.raise_failure()
            binding = self._binding(publish)
            # On Kafka this can take as long as a rebalance.
            if await self._unless_stopped(self._broker.until_it_works(self.consumer.join)):
                self._phase = READY
                self._observer.started(self)
            await self._send(batches(messages))
            if feed:
                self._is_being_fed = True
                service.tasks.start(self._keep_sending(feed))
            await self._work(binding)

    def _open_store(self) -> Store | None:
        return open_store(self.manifest, self.options.broker)

    @property
    def _has_nothing_in_hand(self) -> bool:
        return self._pump.is_empty and not self._running_ticks and not self._is_being_fed

    async def _keep_sending(self, feed: Feed) -> None:
        while messages := await feed():
            await self._send_later(messages)
            self._pump.nudge()
        self._is_being_fed = False

    async def _send_later(self, messages: list[Message]) -> None:
        await self._broker.until_it_works(lambda: self.consumer.send(messages))

    async def _send(self, chunks: Iterator[list[Message]]) -> None:
        for chunk in chunks:
            if self._stopping.is_set():
                await self._service.raise_failure()
                raise BrokerError("stopped before every event was published")
            await self.consumer.send(chunk)

    def _binding(self, publish: Publish | None) -> Binding:
        consumer, acknowledger, engine = (
            self.consumer,
            self._pump.acknowledger,
            self._service.engine,
        )

        async def is_handled_elsewhere(event_type: str) -> bool:
            answer = await self._broker.is_handled_elsewhere(event_type)
            can_tell = not isinstance(consumer, TellsTypes) or consumer.can_tell
            binding.rules = msgspec.structs.replace(binding.rules, skips_unknown=skips and can_tell)
            return answer

        def report(verdict: Verdict) -> None:
            acknowledger.settle(verdict)
            self._observer.attempt(verdict)

        async def give_up(deliveries: Sequence[Delivery]) -> None:
            messages = [binding.unsettled[each] for each in deliveries if each in binding.unsettled]
            engine.stop(messages)
            ends = time.monotonic() + self.options.grace
            while not all(message.verdict for message in messages) and time.monotonic() < ends:
                await asyncio.sleep(0.02)
            await acknowledger.flush()

        callbacks = Callbacks(
            report=report,
            measure=self._observer.measure,
            publish=publish,
            dead_letter=consumer.dead_letter if isinstance(consumer, DeadLetterWriter) else None,
            is_handled_elsewhere=is_handled_elsewhere,
            mark_alone=acknowledger.mark_alone,
        )
        binding = self._service.bind(consumer.source, callbacks, is_worker=True)
        skips = binding.rules.skips_unknown
        self._pump.attach(binding)
        if isinstance(consumer, Rebalances):
            consumer.give_up = give_up
        return binding

    async def _connect(self, step: Callable[[], Awaitable[object]]) -> bool:
        if self.options.health is not None:  # Its readiness tells that the broker is away.
            return await self._unless_stopped(self._broker.until_it_works(step))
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

    async def _work(self, binding: Binding) -> None:
        pump, service, options = self._pump, self._service, self.options
        consuming = service.tasks.start(self._consume())
        service.tasks.start(pump.acknowledger.keep_acking())
        service.tasks.start(pump.keep_tending())
        is_watched = options.health is not None or binding.telemetry
        if is_watched and options.broker not in brokers.EMULATIONS:
            service.tasks.start(keep_counting(self._settings, service))
        if self._retention and isinstance(self.consumer, Trims):
            service.tasks.start(keep_trimming(self.consumer, self._retention))
        fire = functools.partial(self._fire, binding.callbacks.publish)
        announce = self._observer.next_due
        for job, schedule in () if options.no_jobs else self.manifest.schedules.items():
            service.tasks.start(keep_schedule(job, schedule, fire, announce, self._wall_clock))
        await self._stopping.wait()
        pump.nudge()
        ends = time.monotonic() + options.grace
        await service.stop(options.grace)
        # Let the last read end. If it were cancelled, what it took could not be handed back.
        await asyncio.wait([consuming], timeout=2)
        # Progress may take long to write, for a full hand. A broker that is away is not waited for.
        while pump.acknowledger.is_busy:
            with suppress(TimeoutError):
                await asyncio.wait_for(pump.acknowledger.flush(), CONNECT_TIMEOUT)
            if pump.acknowledger.is_busy and (self._broker.is_down or time.monotonic() > ends):
                log.warning("not all acks and progress were written, so handlers may run again")
                break
        await service.raise_failure()
        if options.drain and self._retention and isinstance(self.consumer, Trims):
            await self.consumer.trim(self._retention)

    async def _consume(self) -> None:
        while not self._stopping.is_set():
            # Judged before the fetch, since what finishes during it may have emitted more.
            may_end = self.options.drain and self._has_nothing_in_hand
            is_empty = not await self._pump.fetch()
            if may_end and is_empty and await self._broker.until_it_works(self.consumer.is_drained):
                self.stop()

    async def _fire(self, publish: Publish | None, job: str, due: datetime) -> None:
        if self._stopping.is_set():
            return
        observer = self._observer
        callbacks = Callbacks(report=observer.attempt, measure=observer.measure, publish=publish)
        binding = self._service.bind(TICKS, callbacks, is_worker=True)
        tick = tick_of(job, due)
        self._running_ticks += 1
        try:
            await self._service.run(binding, [Delivery(b"", tick.event_id, event=tick)])
        finally:
            self._running_ticks -= 1

    def _emit_target(self) -> Publish | None:
        if self._emit_to:
            return emitting_to(self._emit_to)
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
