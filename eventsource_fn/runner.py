"""Run an app as a worker: consume from a broker, real or emulated, and fire its schedules."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from typing import Any

import msgspec

from . import brokers
from .brokers.emulation import Emulation
from .brokers.port import CONNECT_TIMEOUT, Consumer, Sender
from .core.app import FROM_LIFESPAN, App
from .core.clock import Clock, FastForward
from .core.engine import Engine
from .core.errors import BrokerError, ConfigurationError
from .core.events import tick_of
from .core.feed import Feed, Publish, publish_nowhere
from .core.messages import Delivery, Message, Source, Verdict
from .core.policy import RetryPolicy
from .publisher import Publisher, batches, publish_with
from .pump import Pump
from .scheduler import WallClock, keep_schedule
from .stores import open_store

log = logging.getLogger("eventsource_fn")

TICKS = Source(system="schedule", name="schedule", retry_in_place=True, logs_failures=True)

_EMULATED_BACKLOG = 2_000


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
        wall_clock: WallClock | None = None,
        state: Any = FROM_LIFESPAN,
    ) -> None:
        self.app = app
        self.options = options
        self.policy = RetryPolicy(
            app.policy.max_retries if options.max_retries is None else options.max_retries,
            app.policy.retry_delay if options.retry_delay is None else options.retry_delay,
        )
        self._concurrency = options.concurrency or app.concurrency
        self._settings = brokers.settings_for(
            options.broker,
            options.prefix,
            group=options.group or app.name,
            sources=tuple(dict.fromkeys(options.sources)),
            dlq=options.dlq,
            pending_idle_ms=options.pending_idle_ms,
            concurrency=self._concurrency,
            retry_delays=frozenset(self.policy.delays()),
        )
        self.consumer = consumer or self._choose_consumer()
        self._emulation = self.consumer if isinstance(self.consumer, Emulation) else None
        self._clock = self._emulation.clock if self._emulation else Clock()
        self._store = open_store(app, options.dedupe_store, emulated=self.is_emulated)
        self._emit_to = (
            Publisher(options.emit_to, prefix=options.prefix) if options.emit_to else None
        )
        self._observer = observer or Observer()
        self._wall_clock = wall_clock or WallClock()
        self._state = state
        self._pump = Pump(self.consumer)
        self._tick_feeds: set[Feed] = set()
        self._stopping = asyncio.Event()

    @property
    def is_emulated(self) -> bool:
        return self._emulation is not None

    def stop(self) -> None:
        """Take nothing new; finish and acknowledge what can be within the grace period."""
        self._stopping.set()

    async def run(self, messages: Iterable[Message] = ()) -> None:
        """Publish `messages`, then consume until stopped or, with `drain`, nothing is left."""
        async with AsyncExitStack() as stack:
            if self._store:
                stack.push_async_callback(self._store.close)
            stack.push_async_callback(self.app.close)
            stack.push_async_callback(self._leave)
            await self.consumer.subscribe()
            if (dlq := self.consumer.dlq) in self.consumer.source.name.split(","):
                raise ConfigurationError(f"{dlq} cannot be both a source and the DLQ")
            publish = await self._open_emit_target(stack)
            engine = await self.app.start(
                store=self._store,
                concurrency=self._concurrency,
                clock=self._clock,
                state=self._state,
            )
            self._observer.started(self)
            chunks = batches(messages)
            if not self._emulation:
                for chunk in chunks:
                    if self._stopping.is_set():
                        raise BrokerError("stopped before every event was published")
                    await self.consumer.send(chunk)
            await self._work(engine, publish, chunks)

    async def _work(
        self, engine: Engine, publish: Publish | None, chunks: Iterator[list[Message]]
    ) -> None:
        consumer, pump = self.consumer, self._pump
        feed = Feed(
            consumer.source,
            self.policy,
            report=self._report,
            publish=publish,
            dead_letter=consumer.dead_letter if consumer.dlq else None,
            worker=pump,
        )
        fire = functools.partial(self._fire, engine, publish)
        announce = self._observer.next_due
        consuming = asyncio.create_task(self._consume(engine, feed, chunks))
        helpers = self._start_all(
            pump.keep_acking(),
            pump.keep_renewing(),
            *(
                keep_schedule(*it, fire, announce, self._wall_clock)
                for it in self.app.schedules.items()
            ),
        )
        consuming.add_done_callback(lambda _: self.stop())
        try:
            await self._stopping.wait()
            pump.nudge()
            grace = self.options.grace
            await asyncio.gather(*(engine.stop(it, grace) for it in [feed, *self._tick_feeds]))
            # A read that is cut off may have been answered, and nobody would hand that back.
            await asyncio.wait([consuming], timeout=2)
            with suppress(TimeoutError):
                await asyncio.wait_for(pump.flush(), CONNECT_TIMEOUT)
        finally:
            feed.error = None
            await engine.stop(feed, 0)
            for task in (consuming, *helpers):
                task.cancel()
            results = await asyncio.gather(consuming, *helpers, return_exceptions=True)
        for result in results:
            if isinstance(result, Exception):
                raise result

    def _start_all(self, *coroutines: Coroutine[Any, Any, None]) -> list[asyncio.Task[None]]:
        def stop_if_failed(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():
                self.stop()

        tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        for task in tasks:
            task.add_done_callback(stop_if_failed)
        return tasks

    async def _consume(self, engine: Engine, feed: Feed, chunks: Iterator[list[Message]]) -> None:
        pump, emulation = self._pump, self._emulation
        while not self._stopping.is_set() and not feed.error:
            # An emulation is fed as it empties, so that a long file is never held in memory.
            while (
                emulation
                and emulation.backlog < _EMULATED_BACKLOG
                and (chunk := next(chunks, None))
            ):
                await emulation.send(chunk)
            # Judged before the fetch, since what finishes during it may have emitted more.
            was_idle, had_room = pump.is_empty and not self._tick_feeds, pump.room
            if deliveries := await pump.fetch():
                engine.submit(feed, deliveries)
                await asyncio.sleep(0)
            elif was_idle and self.options.drain and await pump.persist(self.consumer.is_drained):
                return
            elif emulation:
                if pump.has_acks or not engine.is_idle or not self._clock.skip():
                    await pump.changed(0.05)
            elif not had_room:
                await pump.changed(0.5)

    def _report(self, verdict: Verdict) -> None:
        self._pump.settle(verdict)
        self._observer.attempt(verdict)

    async def _fire(self, engine: Engine, publish: Publish | None, job: str, due: datetime) -> None:
        if self._stopping.is_set():
            return
        report = self._observer.attempt
        feed = Feed(TICKS, self.policy, report=report, publish=publish, worker=self._pump)
        tick = tick_of(job, due)
        self._tick_feeds.add(feed)
        try:
            await engine.run(feed, [Delivery(b"", tick.event_id, event=tick)])
        finally:
            self._tick_feeds.discard(feed)

    def _choose_consumer(self) -> Consumer:
        name, address = self.options.broker, self._settings.address
        if name in brokers.EMULATIONS:
            return brokers.make_emulation(name, self._settings, FastForward())
        if not address.scheme:
            raise ConfigurationError(
                f"unknown broker '{address}': use {', '.join(brokers.EMULATIONS)}, or a URL "
                "such as redis://localhost:6379"
            )
        return brokers.make_consumer(self._settings)

    async def _open_emit_target(self, stack: AsyncExitStack) -> Publish | None:
        if self._emit_to:
            return (await stack.enter_async_context(self._emit_to)).publish
        bus: Sender = self.consumer
        if self.consumer.source.shared and not self.options.sources:
            return functools.partial(publish_with, bus)
        if self._emulation:
            return publish_nowhere
        if not self.consumer.source.shared:
            return None
        # Not back into a source, which is someone else's.
        bus = brokers.make_sender(msgspec.structs.replace(self._settings, sources=()))
        stack.push_async_callback(bus.close)
        return functools.partial(publish_with, bus)

    async def _leave(self) -> None:
        try:
            await asyncio.wait_for(self.consumer.close(), 3 * CONNECT_TIMEOUT)
        except (BrokerError, TimeoutError) as error:
            log.warning("what was not acknowledged comes back later: %s", error)
