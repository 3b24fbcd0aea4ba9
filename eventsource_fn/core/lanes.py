"""Give jobs their turn: in order within a key, and only so many at once."""

from __future__ import annotations

import asyncio
import contextvars
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable
from typing import Any

from .feed import Job

# Handlers that never wait would otherwise keep heartbeats and timers from running.
_LONGEST_TURN = 0.005

_FINISHED = object()

Steps = Generator[Any, Any, None]


class Lanes:
    """A few tasks drain the jobs. Another starts only when those that exist are all waiting."""

    def __init__(self, concurrency: int, run: Callable[[Job], Coroutine[Any, Any, None]]) -> None:
        self._concurrency = concurrency
        self._run = run
        self._ready: deque[Job] = deque()
        self._taken: dict[Hashable, deque[Job]] = {}  # each key in use, and who waits for it
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_spare = False  # a task that has yet to start
        self._running = 0  # jobs that are in the middle of a wait
        self._is_alone = False

    @property
    def is_idle(self) -> bool:
        return not self._ready and not self._running

    def add(self, job: Job) -> bool:
        """False if the job has to wait for its key."""
        if (key := job.key) is not None:
            if key in self._taken:
                self._taken[key].append(job)
                return False
            self._taken[key] = deque()
        self._ready.append(job)
        if not self._has_spare:
            self._add_task()
        return True

    def resume(self, job: Job) -> None:
        """Queue a job that holds its key."""
        self._ready.append(job)
        self._add_task()

    def release(self, job: Job) -> None:
        if (key := job.key) is not None:
            if waiting := self._taken[key]:
                self.resume(waiting.popleft())
            else:
                del self._taken[key]

    def behind(self, job: Job) -> Iterable[Job]:
        return self._taken.get(job.key, ())

    def _add_task(self) -> None:
        if self._ready and not self._has_spare and len(self._tasks) < self._concurrency:
            self._has_spare = True
            self._tasks.add(asyncio.get_running_loop().create_task(self._drain()))

    async def _drain(self) -> None:
        self._has_spare = False
        task = asyncio.current_task()
        assert task
        ready, now = self._ready, time.monotonic
        turn_ends = now() + _LONGEST_TURN
        try:
            while ready and not self._is_alone and not task.cancelling():
                if ready[0].runs_alone and self._running:
                    return  # The last task to finish its job will take this one.
                job = ready.popleft()
                job.task = task
                # Each job has context variables of its own, without the cost of a task each.
                context, steps = job.feed.context.copy(), self._run(job).__await__()
                if (waiting_for := context.run(next, steps, _FINISHED)) is not _FINISHED:
                    await self._see_through(job, context, steps, waiting_for)
                job.task = None
                if now() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = now() + _LONGEST_TURN
        finally:
            self._tasks.discard(task)
            # A cancellation meant for one job must not reach the next, so the task is replaced.
            if task.cancelling():
                self._add_task()

    @types.coroutine
    def _see_through(
        self, job: Job, context: contextvars.Context, steps: Steps, waiting_for: Any
    ) -> Steps:
        """Await the rest of a job that has had to wait, every step of it in its context."""
        self._running += 1
        self._is_alone = job.runs_alone
        self._add_task()
        try:
            while True:
                try:
                    yield waiting_for
                except GeneratorExit:
                    raise
                except BaseException as error:
                    waiting_for = context.run(steps.throw, error)
                else:
                    waiting_for = context.run(steps.send, None)
        except StopIteration:
            return
        finally:
            self._running -= 1
            self._is_alone = False
