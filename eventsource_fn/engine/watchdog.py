"""Time handlers out, and keep track of hung runs: those that were given up on but go on."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Hashable

import msgspec

from ..concurrency.tasks import Tasks
from .call import Call
from .decide import CallResult, Reason
from .execution import Execution

# How long a cancelled handler gets for its `finally` blocks, such as a rollback.
CLEANUP_SECONDS = 3.0
STACK_SECONDS = 60.0

# A hung run is waited for ten times as long as it had run, within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 60.0


class Hung(msgspec.Struct):
    lines: set[Hashable]  # the keys that it keeps, each with its lane
    event_ids: set[str]
    patience: float
    awaited_since: float = 0.0

    @property
    def overdue(self) -> float:
        """0 while it is still waited for. That starts when a call first has to wait, and not
        before, since a function may have been frozen in between.
        """
        self.awaited_since = self.awaited_since or time.monotonic()
        return max(time.monotonic() - self.awaited_since - self.patience, 0)


class Watchdog:
    def __init__(
        self,
        tasks: Tasks,
        on_abandoned: Callable[[Execution, CallResult], None],
        on_hung: Callable[[str, int], None],
    ) -> None:
        """`on_hung` hears by how much a handler's number of hung runs has changed."""
        self._tasks = tasks
        self._on_abandoned, self._on_hung = on_abandoned, on_hung
        self.hung: dict[Execution, Hung] = {}
        self._timed: dict[Execution, float] = {}  # and when each is next looked at
        # One timer serves all runs: nearly all finish in time, and a timer each is slow.
        self._timer: asyncio.TimerHandle | None = None
        self._next_check = math.inf

    def watch(self, execution: Execution, ends: float) -> None:
        execution.ends = ends
        self._timed[execution] = moment = min(ends, execution.started + STACK_SECONDS)
        if moment < self._next_check:
            self._check_at(moment)

    def unwatch(self, execution: Execution) -> None:
        self._timed.pop(execution, None)

    def interrupt(self, execution: Execution) -> None:
        """Cancel it. It counts as hung until its task and its thread have ended."""
        # Only once: a second cancellation would abort the rollback that the first has started.
        if not execution.task or execution in self.hung:
            return
        execution.task.cancel()
        calls, ran_for = execution.calls, time.monotonic() - execution.started
        self.hung[execution] = Hung(
            {call.turn.line for call in calls if call.turn},
            {call.message.events[call.place].event_id for call in calls},
            min(max(10 * ran_for, _LEAST_PATIENCE), _MOST_PATIENCE),
        )
        self._on_hung(execution.handler.name, 1)
        execution.when_over(lambda: self._forget(execution))

    def obstacle_for(self, call: Call) -> CallResult | None:
        """A hung run keeps its keys, and its dedupe claims."""
        event_id = call.message.events[call.place].event_id
        for execution, hung in self.hung.items():
            name, is_own = execution.handler.name, event_id in hung.event_ids
            has_key = call.turn and call.turn.line in hung.lines
            has_claim = is_own and name == call.handler.name and call.handler.dedupe
            # Its siblings run beside it, as they would if it had not hung.
            if is_own and name != call.handler.name:
                continue
            if (has_key or has_claim) and execution.is_running:
                error = TimeoutError(f"{name} ran out of time on this key, and has not returned")
                reason = Reason.OWN_THREAD if is_own else Reason.HUNG_KEY
                return CallResult(error, reason, overdue=hung.overdue)
        return None

    def is_overdue(self, handler: str) -> bool:
        """Whether even its latest hung run has been waited for long enough."""
        own = [hung for it, hung in self.hung.items() if it.handler.name == handler]
        return bool(own and own[-1].overdue)

    def handler_of(self, task: object) -> str | None:
        """Safe to call from another thread."""
        return next((it.handler.name for it in list(self._timed) if it.task is task), None)

    def close(self) -> None:
        self._check_at(math.inf)

    def _forget(self, execution: Execution) -> None:
        del self.hung[execution]
        self._on_hung(execution.handler.name, -1)

    def _check_at(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next_check = moment
        if moment < math.inf:
            delay = max(moment - time.monotonic(), 0.001)
            self._timer = self._tasks.loop.call_later(delay, self._tasks.guard, self._check)

    def _check(self) -> None:
        now = time.monotonic()
        for execution in [each for each, ends in self._timed.items() if ends <= now]:
            if execution.has_timed_out:  # It has ignored the cancellation, so go on without it.
                self.unwatch(execution)
                self._on_abandoned(
                    execution, CallResult(execution.failed(execution.timeout_error()))
                )
            elif now < execution.ends:
                self._timed[execution] = execution.ends
                if not execution.handler.schedule:  # A job may well take hours.
                    execution.log_stack()
            else:
                execution.has_timed_out = True
                self._timed[execution] = now + CLEANUP_SECONDS
                self.interrupt(execution)
        self._check_at(min(self._timed.values(), default=math.inf))
