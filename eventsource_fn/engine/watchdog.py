"""Time handlers out, and keep track of stragglers: calls that were given up on but still run."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Hashable

from ..app.errors import ServiceError
from .calls import Call
from .tasks import Tasks

# How long a cancelled handler gets for its `finally` blocks, such as a rollback.
CLEANUP_SECONDS = 3.0

# A straggler is waited for ten times as long as it had run, within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 60.0


class Watchdog:
    def __init__(self, concurrency: int, tasks: Tasks) -> None:
        self._tasks = tasks
        self._most_stragglers = max(2 * concurrency, 8)
        self._stragglers: dict[Call, float] = {}  # and until when each is waited for
        self._timed: dict[Call, float] = {}  # and when each one's time is up
        # One timer serves all calls: nearly all finish in time, and a timer each is slow.
        self._timer: asyncio.TimerHandle | None = None
        self._next_check = math.inf

    def watch(self, call: Call, ends: float) -> None:
        self._timed[call] = ends
        if ends < self._next_check:
            self._check_at(ends)

    def unwatch(self, call: Call) -> None:
        self._timed.pop(call, None)

    def interrupt(self, call: Call) -> None:
        """Cancel the call. Its thread, or a task that ignores this, makes it a straggler."""
        if call.task:
            call.task.cancel()
            now = time.monotonic()
            patience = min(max(10 * (now - call.started), _LEAST_PATIENCE), _MOST_PATIENCE)
            self._stragglers.setdefault(call, now + patience)

    def straggler_ahead_of(self, key: Hashable | None, event_id: str) -> Call | None:
        """One that a message must wait for: it has the message's key, or the last free thread."""
        if not self._stragglers:
            return None
        self._stragglers = {call: t for call, t in self._stragglers.items() if call.is_running}
        if len(self._stragglers) >= self._most_stragglers:
            if self.is_overdue(newest := max(self._stragglers, key=self._stragglers.__getitem__)):
                names = ", ".join(sorted({call.handler.name for call in self._stragglers}))
                raise ServiceError(
                    f"{len(self._stragglers)} calls of {names} ran out of time and have not "
                    "returned, and only a new process can free their threads"
                )
            return newest
        for call in self._stragglers:
            # Its dedupe claim would keep a retry of the same event waiting for ever.
            holds_claim = call.handler.dedupe and call.decoded.event_id == event_id
            if (key is not None and call.key == key) or (holds_claim and self.is_overdue(call)):
                return call
        return None

    def is_overdue(self, straggler: Call) -> bool:
        return time.monotonic() > self._stragglers[straggler]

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
            else:
                call.has_timed_out = True
                self._timed[call] = now + CLEANUP_SECONDS
                self.interrupt(call)
        self._check_at(min(self._timed.values(), default=math.inf))
