"""The engine bound to one source: for one invocation of a function, or a worker's whole life."""

from __future__ import annotations

import asyncio
import contextvars
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from ..codec.decoding import Decoded
from ..concurrency.frames import FirstTracebacks
from ..concurrency.tasks import Task
from ..delivery.values import Delivery, Publish, Verdict, WriteDeadLetter
from . import telemetry
from .decide import CallResult, Rules
from .repeats import Repeats

if TYPE_CHECKING:
    from .execution import Execution
    from .message import Message


class Callbacks(msgspec.Struct, frozen=True, kw_only=True):
    """What the host does for the engine."""

    report: Callable[[Verdict], object] | None = None  # A worker settles the message by it.
    measure: Callable[[Execution, CallResult], object] | None = None
    publish: Publish | None = None
    dead_letter: WriteDeadLetter | None = None
    is_handled_elsewhere: Callable[[str], Awaitable[bool]] | None = None  # takes a type
    # While a delivery is marked, a crash of the process is its doing.
    mark_alone: Callable[[Delivery, bool], Awaitable[None]] | None = None


class Binding:
    def __init__(
        self, rules: Rules, callbacks: Callbacks, group: str, deadline: float, platform: object
    ) -> None:
        self.rules = rules
        self.callbacks = callbacks
        self.group = group
        self.deadline = deadline  # on time.monotonic()
        self.platform = platform  # its own object for this invocation
        self.telemetry = telemetry.current()
        self.context = contextvars.copy_context()  # each handler call gets a copy
        self.context.run(telemetry.is_wanted.set, self.telemetry is not None)
        self.tracebacks = FirstTracebacks()
        self.repeats = Repeats()
        self.unsettled: dict[Delivery, Message] = {}  # in arrival order
        self.hooks: set[Task] = set()  # that are hearing of its dead letters
        self.cleanups: set[Task] = set()  # such as the rollbacks of handlers that were cut off
        self._is_settled = asyncio.Event()

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def start_trace(self, decoded: Decoded, delivery: Delivery, attempt: int) -> telemetry.Trace:
        assert self.telemetry
        facts = self.rules.source, decoded, delivery.id, attempt
        return telemetry.Trace(self.telemetry, self.context, *facts)

    def forget(self, delivery: Delivery) -> None:
        del self.unsettled[delivery]
        if not self.unsettled:
            self._is_settled.set()

    async def wait(self, seconds: float) -> None:
        """Until every message is settled and every hook has returned, but no longer than this."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                while self.unsettled:
                    self._is_settled.clear()
                    await self._is_settled.wait()
                if self.hooks:
                    await asyncio.wait(self.hooks)


def keep_until_done(task: Task, tasks: set[Task]) -> None:
    tasks.add(task)
    task.add_done_callback(tasks.discard)
