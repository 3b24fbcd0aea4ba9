"""A stream of deliveries into the engine, and the state of each one while it is there."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec

from . import telemetry
from .clock import Clock
from .decide import Rules
from .decoding import Work
from .errors import Failure
from .events import Event
from .messages import Cause, Delivery, Source, Verdict
from .policy import RetryPolicy
from .threads import Call

Publish = Callable[..., Awaitable[None]]  # takes events
DeadLetter = Callable[[Delivery, Cause], Awaitable[None]]


async def publish_nowhere(*events: Event) -> None:
    """For an emulation with no bus to emit to. The verdict still lists the events."""


class Worker(Protocol):
    """A long-running process's side of a feed. A function has none: its platform retries."""

    async def retry(self, delivery: Delivery, delay: float) -> None:
        """Have the broker deliver this again, to this group alone."""

    def alone(self, delivery: Delivery) -> AbstractAsyncContextManager[None]:
        """While entered, a crash of the process is this delivery's doing."""


class Feed:
    """One invocation of a function, or the whole life of a runner."""

    rules: Rules

    def __init__(
        self,
        source: Source,
        policy: RetryPolicy,
        *,
        report: Callable[[Verdict], object] | None = None,
        publish: Publish | None = None,
        dead_letter: DeadLetter | None = None,
        worker: Worker | None = None,
        deadline: float = math.inf,
    ) -> None:
        self.source = source
        self.policy = policy
        self.report = report  # hears of every attempt
        self.publish = publish
        self.dead_letter = dead_letter
        self.worker = worker
        self.deadline = deadline  # on time.monotonic()
        self.telemetry = telemetry.current()
        self.context = contextvars.copy_context()
        self.jobs: dict[Job, None] = {}  # those with no last verdict yet, in arrival order
        self.is_stopping = False
        self.error: Exception | None = None
        self._waiters: list[asyncio.Future[None]] = []

    async def settled(self, timeout: float = math.inf) -> None:
        """Wait until every job has its last verdict, or `timeout` has passed."""
        if self.jobs and not self.error:
            loop = asyncio.get_running_loop()
            self._waiters.append(waiter := loop.create_future())
            timer = loop.call_later(timeout, self.wake) if timeout < math.inf else None
            try:
                await waiter
            finally:
                if timer:
                    timer.cancel()
        if self.error:
            raise self.error

    def wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)


class Job(msgspec.Struct, eq=False):
    """A delivery, from its arrival to its last verdict."""

    delivery: Delivery
    feed: Feed
    works: list[Work]
    attempt: int
    key: Hashable | None = None
    in_place: bool = False  # it is retried here, holding its key, rather than by its source
    runs_alone: bool = False  # it is suspected of crashing the process
    task: asyncio.Task[None] | None = None  # the one running it now
    wait: tuple[float, Clock] | None = None  # what it is to wait once its turn is over
    resume: Callable[[], None] | None = None  # ends that wait
    verdict: Verdict | None = None  # the last one
    unwritten: Verdict | None = None  # a retry or dead letter that the broker has yet to confirm
    stalls: int = 0  # waits for a broker or a dedupe claim, which are no attempts

    # The results of the current attempt.
    failures: list[Failure] = []
    emitted: tuple[Event, ...] = ()
    deduped: tuple[str, ...] = ()
    only: frozenset[str] | None = None  # the handlers left to run after a wait for a claim
    threads: tuple[Call, ...] = ()  # handlers that were given up on but are still running
    span: telemetry.Span | None = None
    earlier: Sequence[Failure] = ()  # the failures of the attempt before, when retried in place

    def after_threads(self, callback: Callable[[Job], object]) -> None:
        """Call back once no handler of this job is running on a thread any more."""
        if self.threads:
            self.threads = tuple(call for call in self.threads if not call.returned)
        if self.threads and self.key is not None:
            self.threads[0].on_return.append(lambda: self.after_threads(callback))
        else:
            callback(self)
