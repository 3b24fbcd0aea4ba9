"""Time handlers out, and keep track of stragglers: calls that were given up on but still run."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Hashable

from ..app.errors import NoThreadsError
from .calls import Call
from .tasks import Tasks

log = logging.getLogger("eventsource_fn")

# How long a cancelled handler gets for its `finally` blocks, such as a rollback.
CLEANUP_SECONDS = 3.0
STACK_SECONDS = 60.0

# A straggler is waited for ten times as long as it had run, within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 60.0


class Watchdog:
    def __init__(self, concurrency: int, tasks: Tasks) -> None:
        self._tasks = tasks
        self._most_stragglers = max(2 * concurrency, 8)
        self.stragglers: dict[Call, float] = {}  # and how long each is waited for
        self._timed: dict[Call, float] = {}  # and when each is next looked at
        # One timer serves all calls: nearly all finish in time, and a timer each is slow.
        self._timer: asyncio.TimerHandle | None = None
        self._next_check = math.inf

    def watch(self, call: Call, ends: float) -> None:
        call.ends = ends
        self._timed[call] = moment = min(ends, call.started + STACK_SECONDS)
        if moment < self._next_check:
            self._check_at(moment)

    def unwatch(self, call: Call) -> None:
        self._timed.pop(call, None)

    def interrupt(self, call: Call) -> None:
        """Cancel the call. Its thread, or a task that ignores this, makes it a straggler."""
        # Only once: a second cancellation would abort the rollback that the first has started.
        if call.task and call not in self.stragglers:
            call.task.cancel()
            patience = min(
                max(10 * (time.monotonic() - call.started), _LEAST_PATIENCE), _MOST_PATIENCE
            )
            self.stragglers[call] = patience

    def straggler_ahead_of(self, key: Hashable | None, event_id: str) -> Call | None:
        """One that a message must wait for: it has the message's key, or the last free thread."""
        if not self.stragglers:
            return None
        self.stragglers = {call: t for call, t in self.stragglers.items() if call.is_running}
        if len(self.stragglers) >= self._most_stragglers:
            newest = next(reversed(self.stragglers))
            names = ", ".join(sorted({call.handler.name for call in self.stragglers}))
            if not newest.awaited_since:
                log.warning("nothing starts until one of the timed-out calls of %s returns", names)
            if self.overdue_by(newest):
                raise NoThreadsError(
                    f"{len(self.stragglers)} calls of {names} ran out of time and have not "
                    "returned, and only a new process can free their threads"
                )
            return newest
        for call in self.stragglers:
            # Its dedupe claim would keep a retry of the same event waiting for ever.
            holds_claim = call.handler.dedupe and call.decoded.event_id == event_id
            if (key is not None and call.key == key) or (holds_claim and self.overdue_by(call)):
                return call
        return None

    def overdue_by(self, straggler: Call) -> float:
        """0 while it is still waited for. That starts when a message first has to wait, and not
        before, since a function may have been frozen in between.
        """
        straggler.awaited_since = straggler.awaited_since or time.monotonic()
        return max(time.monotonic() - straggler.awaited_since - self.stragglers[straggler], 0)

    @property
    def is_out_of_threads(self) -> bool:
        """Safe to call from another thread."""
        return sum(call.is_running for call in list(self.stragglers)) >= self._most_stragglers

    def handler_of(self, task: object) -> str | None:
        """Safe to call from another thread."""
        return next((it.handler.name for it in list(self._timed) if it.task is task), None)

    def close(self) -> None:
        self._check_at(math.inf)

    def _check_at(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next_check = moment
        if moment < math.inf:
            delay = max(moment - time.monotonic(), 0.001)
            self._timer = self._tasks.loop.call_later(delay, self._tasks.guard, self._check)

    def _check(self) -> None:
        now = time.monotonic()
        for call in [call for call, ends in self._timed.items() if ends <= now]:
            if call.has_timed_out:  # It has ignored the cancellation, so go on without it.
                self.unwatch(call)
                if call.on_result:
                    call.on_result(call, call.failed(call.timeout_error()))
            elif now < call.ends:
                self._timed[call] = call.ends
                if not call.handler.schedule:  # A job may well take hours.
                    call.log_stack()
            else:
                call.has_timed_out = True
                self._timed[call] = now + CLEANUP_SECONDS
                self.interrupt(call)
        self._check_at(min(self._timed.values(), default=math.inf))
