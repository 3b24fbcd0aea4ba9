"""One source's deliveries during one invocation of a function, or a worker's whole life."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

import msgspec

from . import telemetry
from .decide import Rules
from .frames import FirstTracebacks
from .tasks import Task
from .values import Delivery, HandlerResult, Progress, Publish, Verdict, WriteDeadLetter

log = logging.getLogger("eventsource_fn")


class Outlets(msgspec.Struct, frozen=True, kw_only=True):
    """Where the engine's decisions go. With no `redeliver`, the platform retries by itself."""

    report: Callable[[Verdict], object] | None = None  # hears of every attempt
    measure: Callable[[Any, HandlerResult], object] | None = None  # hears of every `Call`
    publish: Publish | None = None
    dead_letter: WriteDeadLetter | None = None
    redeliver: Callable[[Delivery, float, Progress], Awaitable[None]] | None = None
    is_handled_elsewhere: Callable[[str], Awaitable[bool]] | None = None  # takes a type
    # While a delivery is marked, a crash of the process is its doing.
    mark_alone: Callable[[Delivery, bool], Awaitable[None]] | None = None
    on_wait: Callable[[], object] | None = None  # a message waits for a batch or a gate


class Unsettled(Protocol):
    def hold(self, *, even_if_running: bool = True) -> None: ...


class Intake:
    def __init__(
        self, rules: Rules, outlets: Outlets, deadline: float = math.inf, platform: object = None
    ) -> None:
        self.rules = rules
        self.outlets = outlets
        self.deadline = deadline  # on time.monotonic()
        self.platform = platform  # its own object for this invocation
        self.telemetry = telemetry.current()
        self.context = contextvars.copy_context()  # each handler call gets a copy
        self.context.run(telemetry.is_wanted.set, self.telemetry is not None)
        self.tracebacks = FirstTracebacks()
        self.unsettled: dict[Delivery, Unsettled] = {}  # in arrival order
        self.cancelled: set[Task] = set()  # handlers that were cut off, and are cleaning up
        self.batchers: dict[str, Any] = {}  # by handler
        self._is_settled = asyncio.Event()

    def forget(self, delivery: Delivery) -> None:
        del self.unsettled[delivery]
        if not self.unsettled:
            self._is_settled.set()

    def hold_all(self, *, even_if_running: bool = True) -> None:
        for message in list(self.unsettled.values()):
            message.hold(even_if_running=even_if_running)

    async def give_up(self, deliveries: Sequence[Delivery], seconds: float) -> None:
        """Hold those that are not running, and wait so long for the others to be settled."""
        for delivery in deliveries:
            if message := self.unsettled.get(delivery):
                message.hold(even_if_running=False)
        ends = time.monotonic() + seconds
        while (
            deliveries := [it for it in deliveries if it in self.unsettled]
        ) and time.monotonic() < ends:
            await asyncio.sleep(0.02)

    async def settle_within(self, seconds: float, cleanup: float) -> None:
        """Then cut off what is left, and give cancelled handlers `cleanup` seconds to end."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(seconds, self.hold_all) if seconds < math.inf else None
        try:
            while self.unsettled:
                self._is_settled.clear()
                await self._is_settled.wait()
        finally:
            if timer:
                timer.cancel()
            self.hold_all()
            if self.cancelled and (await asyncio.wait(self.cancelled, timeout=cleanup))[1]:
                log.warning("a handler that was cancelled has not ended within %g s", cleanup)
                self.cancelled.clear()
