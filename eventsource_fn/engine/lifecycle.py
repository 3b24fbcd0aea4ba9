"""One message's way through the engine, from its arrival to its last verdict."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Coroutine
from enum import StrEnum
from typing import Any

import msgspec

from ..app.errors import NO_HANDLER, Failure
from ..app.policy import backoff
from ..app.text import describe, one_line
from ..codec.decoding import Decoder
from .calls import Call, log_failure
from .clock import Clock, Timer
from .decide import HOLD, Decision, decide, failures_of, first_attempt, must_run_alone
from .intake import Intake
from .invoke import Invoker
from .lanes import Lanes
from .reading import read
from .tasks import Task, Tasks, start_eagerly
from .telemetry import Trace
from .values import Cause, Delivery, HandlerResult, Outcome, Verdict
from .watchdog import Watchdog

log = logging.getLogger("eventsource_fn")

_WRITE_TIMEOUT = 60.0
_REAL_CLOCK = Clock()


class State(StrEnum):
    QUEUED = "queued"  # for its key, or for an execution slot
    RUNNING = "running"  # its handlers
    WAITING = "waiting"  # for a time to pass; it keeps its key, but takes no slot
    WRITING = "writing"  # its retry or dead letter, which the broker has yet to confirm
    SETTLED = "settled"


QUEUED, RUNNING, WAITING, WRITING, SETTLED = State

_NEXT_STATES = {
    QUEUED: {RUNNING, WAITING, WRITING, SETTLED},
    RUNNING: {WAITING, WRITING, SETTLED},
    WAITING: {QUEUED, SETTLED},
    WRITING: {WAITING, SETTLED},
}


class Parts(msgspec.Struct):
    """What all the messages of one engine share."""

    decoder: Decoder
    invoker: Invoker
    lanes: Lanes[Lifecycle]
    watchdog: Watchdog
    tasks: Tasks
    clock: Clock  # for the waits between attempts
    is_stopping: bool = False


class Lifecycle:
    def __init__(self, delivery: Delivery, intake: Intake, parts: Parts) -> None:
        self.delivery = delivery
        self.state = QUEUED
        self.verdict: Verdict | None = None  # the last one
        self.runs_alone = must_run_alone(delivery, intake.rules)
        self._intake = intake
        self._parts = parts
        self._events, self.key = read(delivery, parts.decoder, intake.rules)
        # Of the current attempt, by the event's place in the message and the handler's name.
        self._results: dict[tuple[int, str], HandlerResult] = {}
        self._earlier_failures: list[Failure] = []
        self._calls: dict[Call, None] = {}
        self._place = -1  # of the event whose handlers are running
        self._trace: Trace | None = None
        self._unwritten: Verdict | None = None
        self._stalls = 0  # waits for a broker or a straggler
        self._pending: Task | Timer | None = None  # the write or the wait that is under way
        intake.unsettled[self] = None
        self._attempt = first_attempt(delivery, not parts.lanes.add(self), intake.rules)

    def start(self) -> None:
        """Its turn has come."""
        if self.delivery.revoked or self._parts.is_stopping:
            return self.hold()
        if self._unwritten:
            self._enter(WRITING)
            return self._in_a_task(self._write(self._unwritten))
        watchdog, first = self._parts.watchdog, self._events[0]
        straggler = watchdog.straggler_ahead_of(self.key, first.event_id)
        if straggler and not watchdog.is_overdue(straggler):
            return self._stall(longest=1)
        self._enter(RUNNING)
        self._place = -1
        if telemetry := self._intake.telemetry:
            source, context = self._intake.rules.source, self._intake.context
            self._trace = Trace(
                telemetry, context, source, first, self.delivery.id, self._attempt.number
            )
        if straggler:
            name = straggler.handler.name
            error = TimeoutError(f"{name} ran out of time on this key, and has still not returned")
            self._fail(0, name, error)
            self._place = len(self._events)
        if straggler or self.runs_alone or not self._call_handlers():
            self._in_a_task(self._go_on())

    def hold(self, *, even_if_running: bool = True) -> None:
        """Give the message back as it came."""
        if self.state is SETTLED or (self.state in (RUNNING, WRITING) and not even_if_running):
            return
        if self._pending:
            self._pending.cancel()
        for call in self._calls:
            call.on_result = None
            self._parts.watchdog.interrupt(call)
            if call.task:
                self._intake.cancelled.add(call.task)
                call.task.add_done_callback(self._intake.cancelled.discard)
        self._calls.clear()
        verdict = self._verdict(HOLD)
        verdict.failures = verdict.failures or self._earlier_failures
        self._settle(verdict)

    def _enter(self, state: State) -> None:
        assert state in _NEXT_STATES[self.state], f"{self.state} to {state}"
        self.state = state

    def _in_a_task(self, step: Coroutine[Any, Any, None]) -> None:
        self._parts.tasks.start(step, (self._trace or self._intake).context.copy())

    def _call_handlers(self) -> bool:
        """Those of the next event, if any. A message with several, as S3 sends, takes turns."""
        while not self._calls and self._place + 1 < len(self._events):
            self._place += 1
            decoded = self._events[self._place]
            if decoded.error:
                self._fail(self._place, NO_HANDLER, decoded.error)
                continue
            for handler in decoded.handlers:
                if (self._place, handler.name) not in self._results:
                    call = Call(
                        *(handler, decoded, self.delivery.id, self.key, self._attempt.number),
                        *(self._intake.deadline, self._intake.outlets.publish, self._give_up),
                    )
                    self._calls[call] = None
        if not self._calls:
            return False
        self._pending = None
        context = self._trace.dispatch(decoded) if self._trace else self._intake.context
        for call in list(self._calls):
            call.task = start_eagerly(self._parts.tasks.loop, self._run(call), context.copy())
        return True

    async def _run(self, call: Call) -> None:
        """The body of the call's own task."""
        parts = self._parts
        try:
            call.started = time.monotonic()
            if parts.lanes.is_burst_over(call.started):
                await parts.lanes.next_burst()
                call.started = time.monotonic()
            if call.started > call.deadline:
                self.hold()
            if call.on_result:
                invoke = parts.invoker.invoke
                result = await (self._trace.handle(call, invoke) if self._trace else invoke(call))
                if call in self._calls and self._collect(call, result):
                    if self.runs_alone or self._place + 1 < len(self._events):
                        self._in_a_task(self._go_on())
                    else:
                        await self._conclude()
        except Exception as error:
            parts.tasks.fail(error)

    def _collect(self, call: Call, result: HandlerResult) -> bool:
        """Whether that was the last call."""
        if result.error is not None:
            self._intake.tracebacks.trim(result.handler, result.error)
        self._results[self._place, result.handler] = result
        call.on_result = None
        del self._calls[call]
        return not self._calls

    def _give_up(self, call: Call, result: HandlerResult) -> None:
        if self._collect(call, result):
            self._in_a_task(self._go_on())

    async def _go_on(self) -> None:
        """Whatever has to be awaited before, between and after the calls."""
        if self.state is SETTLED:
            return
        self._pending = asyncio.current_task()
        mark_alone = self._intake.outlets.mark_alone if self.runs_alone else None
        if mark_alone and self._place < 0:
            await mark_alone(self.delivery, True)
        elif self._place + 1 < len(self._events):
            await asyncio.sleep(0)  # Or eager tasks would nest, one deeper for each event.
        if not self._call_handlers():
            if mark_alone:
                await mark_alone(self.delivery, False)
            await self._conclude()

    def _fail(self, place: int, name: str, error: Exception) -> None:
        """Record a failure for which no handler was called."""
        self._results[place, name] = result = HandlerResult(name, error)
        if failures_of([result], self._intake.rules):
            log_failure(name, error, self._events[place], self._attempt.number)

    async def _conclude(self) -> None:
        attempt, intake = self._attempt, self._intake
        attempt.seconds_left = intake.deadline - time.monotonic()
        attempt.names_a_type = bool(self._events[0].event_type)
        attempt.is_revoked = self.delivery.revoked
        decision = decide(self._results.values(), attempt, intake.rules)
        verdict = self._verdict(decision)
        if not verdict.failures or decision.outcome in (Outcome.LOGGED, Outcome.HELD):
            self._settle(verdict)
        elif not decision.is_in_place:
            self._enter(WRITING)
            await self._write(verdict)
        elif decision.outcome is Outcome.POSTPONED:
            attempt.postponements += 1
            self._results = {k: it for k, it in self._results.items() if it.error is None}
            self._wait(decision.delay, _REAL_CLOCK)
        else:
            attempt.number, attempt.postponements = attempt.number + 1, 0
            self._results, self._earlier_failures = {}, verdict.failures
            # Decoded afresh, since a handler may have changed a list or a dict of the event.
            self._events, _ = read(self.delivery, self._parts.decoder, intake.rules)
            self._wait(decision.delay, self._parts.clock, verdict)

    async def _write(self, verdict: Verdict) -> None:
        if self.state is SETTLED:
            return
        self._unwritten, self._pending = verdict, asyncio.current_task()
        rules, outlets = self._intake.rules, self._intake.outlets
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT):
                if verdict.cause and outlets.dead_letter:
                    await outlets.dead_letter(self.delivery, verdict.cause)
                elif outlets.retry:
                    await outlets.retry(self.delivery, verdict.delay)
        except (Exception, asyncio.CancelledError) as error:  # A client may cancel its own waits.
            if self.state is SETTLED:
                return
            log.warning(
                "the %s of %s was not written, so the message stays unacknowledged: %s",
                *("dead letter" if verdict.cause else "retry", one_line(verdict.event_id)),
                describe(error),
            )
            if rules.repeats_writes:
                return self._stall(longest=10)
            verdict.outcome, verdict.cause = Outcome.RETRY, None
        if self.state is SETTLED:
            return
        if verdict.outcome is Outcome.RETRY and rules.source.ordered:
            for later in self._parts.lanes.behind(self):
                if later in self._intake.unsettled:
                    later.hold()
        self._settle(verdict)

    def _stall(self, longest: float) -> None:
        self._stalls += 1
        self._wait(backoff(self._stalls, longest), _REAL_CLOCK)

    def _wait(self, delay: float, clock: Clock, verdict: Verdict | None = None) -> None:
        self._enter(WAITING)
        self._parts.lanes.free_slot(self)
        self._pending = clock.call_later(delay, self._queue)
        self._report(verdict)
        if self._parts.is_stopping:
            self.hold()

    def _queue(self) -> None:
        self._enter(QUEUED)
        self._pending = None
        self._parts.lanes.queue(self)

    def _settle(self, verdict: Verdict) -> None:
        self._enter(SETTLED)
        self.verdict, self._pending = verdict, None
        self._parts.lanes.remove(self)
        self._intake.forget(self)
        self._report(verdict)

    def _report(self, verdict: Verdict | None) -> None:
        intake, trace, self._trace = self._intake, self._trace, None
        if trace:
            trace.end(verdict)
        if verdict and intake.telemetry:
            intake.telemetry.count(intake.rules.source, verdict)
        if verdict and intake.outlets.report:
            try:
                intake.outlets.report(verdict)
            except Exception as error:
                self._parts.tasks.fail(error)

    def _verdict(self, decision: Decision) -> Verdict:
        subject, results = self._events[0], self._results
        failures = failures_of(results.values(), self._intake.rules)
        if failures:
            failed = [
                at for at in sorted(results) if failures_of([results[at]], self._intake.rules)
            ]
            failures = failures_of([results[at] for at in failed], self._intake.rules)
            subject = self._events[failed[0][0]]
        event_type, event_id, number = subject.event_type, subject.event_id, self._attempt.number
        verdict = Verdict(
            decision.outcome,
            self.delivery,
            event_type,
            event_id,
            number,
            subject.handlers,
            failures,
        )
        verdict.delay, verdict.is_in_place = decision.delay, decision.is_in_place
        for result in results.values():
            verdict.emitted += result.emitted
            verdict.deduped += (result.handler,) if result.was_deduped else ()
        if decision.outcome is Outcome.DEAD_LETTERED:
            verdict.cause = Cause.of(failures, number, event_id, event_type)
        return verdict
