"""Run each call alone that may have killed the process, so that a crash shows whose it is."""

from __future__ import annotations

import asyncio
import contextvars
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ..concurrency.tasks import Task, Tasks
from .call import Call
from .execution import Execution

if TYPE_CHECKING:
    from .scheduler import Scheduler

_FIRST_PATIENCE = 1.0  # for the running calls to end


class Isolation:
    def __init__(self, scheduler: Scheduler, tasks: Tasks) -> None:
        self._scheduler, self._tasks = scheduler, tasks
        self.suspects: dict[Call, None] = {}  # that are ready
        self.is_pausing = False  # nothing else may start
        self.has_changed = asyncio.Event()  # a run has ended
        self.task: Task | None = None

    def add(self, call: Call) -> None:
        self.suspects[call] = None
        if self.task is None:
            self.task = contextvars.Context().run(self._tasks.start, self._run_all())

    async def _run_all(self) -> None:
        patience, running = _FIRST_PATIENCE, self._scheduler.executions
        while self.suspects:
            call = next(filter(self._has_room, self.suspects), None)
            self._pause(call is not None)
            if call is None:
                await asyncio.sleep(0.05)
            elif not await self._have_ended(set(running), patience):
                # One slow handler must not keep all the others idle. So work goes on until that
                # one has finished, and the next try waits twice as long.
                self._pause(False)
                await self._have_ended(set(running), None)
                patience *= 2
            elif call in self.suspects and self._has_room(call):
                patience = _FIRST_PATIENCE
                await self._run_alone(call)
        self.task = None
        self._pause(False)

    async def _run_alone(self, call: Call) -> None:
        scheduler, delivery = self._scheduler, call.message.delivery
        mark_alone = call.message.binding.callbacks.mark_alone
        if mark_alone:
            await mark_alone(delivery, True)
        if call in self.suspects:
            del self.suspects[call]
            scheduler.queues[call.handler.name].occupy([call], now := time.monotonic())
            scheduler.start([[call]], now)
            await self._have_ended(set(scheduler.executions), None)
        if mark_alone:
            await mark_alone(delivery, False)

    def _has_room(self, call: Call) -> bool:
        """Or will have, once the running calls have ended."""
        queue = self._scheduler.queues[call.handler.name]
        return bool(queue.running or queue.free_slots()) and queue.is_within_rate(time.monotonic())

    def _pause(self, is_pausing: bool) -> None:
        self.is_pausing = is_pausing
        self._scheduler.start_soon()

    async def _have_ended(self, executions: set[Execution], seconds: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not executions.isdisjoint(self._scheduler.executions):
                    self.has_changed.clear()
                    await self.has_changed.wait()
                return True
        return False
