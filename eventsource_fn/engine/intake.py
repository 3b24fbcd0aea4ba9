"""One source's deliveries during one invocation of a function, or a worker's whole life."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec

from . import telemetry
from .decide import Rules
from .frames import FirstTracebacks
from .tasks import Task
from .values import Delivery, Publish, Verdict, WriteDeadLetter

log = logging.getLogger("eventsource_fn")


class Outlets(msgspec.Struct, frozen=True, kw_only=True):
    """Where the engine's decisions go. With no `retry`, the platform retries by itself."""

    report: Callable[[Verdict], object] | None = None  # hears of every attempt
    publish: Publish | None = None
    dead_letter: WriteDeadLetter | None = None
    retry: Callable[[Delivery, float], Awaitable[None]] | None = None
    # While a delivery is marked, a crash of the process is its doing.
    mark_alone: Callable[[Delivery, bool], Awaitable[None]] | None = None


class Unsettled(Protocol):
    def hold(self, *, even_if_running: bool = True) -> None: ...


class Intake:
    def __init__(self, rules: Rules, outlets: Outlets, deadline: float = math.inf) -> None:
        self.rules = rules
        self.outlets = outlets
        self.deadline = deadline  # on time.monotonic()
        self.telemetry = telemetry.current()
        self.context = contextvars.copy_context()  # each handler call gets a copy
        self.tracebacks = FirstTracebacks()
        self.unsettled: dict[Unsettled, None] = {}  # in arrival order
        self.cancelled: set[Task] = set()  # handlers that were cut off, and are cleaning up
        self._is_settled = asyncio.Event()

    def forget(self, message: Unsettled) -> None:
        del self.unsettled[message]
        if not self.unsettled:
            self._is_settled.set()

    def hold_all(self, *, even_if_running: bool = True) -> None:
        for message in list(self.unsettled):
            message.hold(even_if_running=even_if_running)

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
