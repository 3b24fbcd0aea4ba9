"""One message's way through the engine, from its arrival to its last verdict."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import msgspec

from ..app.errors import Failure, NotYetError, is_permanent
from ..app.manifest import Manifest
from ..app.policy import backoff
from ..app.text import describe, one_line
from ..codec.decoding import Decoder
from .attempts import Crew, Run
from .calls import Call, log_dead_letter
from .clock import Clock, Timer
from .decide import HOLD, Decision, decide, first_attempt
from .intake import Intake
from .reading import read
from .results import Results, ack_if_all_succeeded, successes_of, verdict_of
from .tasks import Task
from .telemetry import Trace
from .values import NO_PROGRESS, Delivery, HandlerResult, Outcome, Progress, Verdict

if TYPE_CHECKING:
    from .admission import Admission

log = logging.getLogger("eventsource_fn")

_WRITE_TIMEOUT = 60.0
_DOUBT_SECONDS = 2.0
_REAL_CLOCK = Clock()


class State(StrEnum):
    QUEUED = "queued"  # for its key, or for an execution slot
    RUNNING = "running"  # its handlers
    WAITING = "waiting"  # for a time to pass; it takes no slot
    WRITING = "writing"  # its retry, postponement or dead letter, which the broker must confirm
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

    manifest: Manifest
    decoder: Decoder
    crew: Crew
    clock: Clock  # for the waits between attempts
    admission: Callable[[Any, Intake, Crew], Admission] | None
    is_stopping: bool = False


class Lifecycle:
    _has_failed_a_write = False

    def __init__(self, delivery: Delivery, intake: Intake, parts: Parts) -> None:
        self.delivery = delivery
        self.state = QUEUED
        self.verdict: Verdict | None = None  # the last one
        self._intake = intake
        self._parts = parts
        self._lanes = parts.crew.lanes
        self.events, self.key = read(delivery, parts.decoder, intake.rules)
        self.runs_alone = delivery.is_suspect and not delivery.crashed_alone
        self.results: Results = {}  # of the current attempt
        self._earlier_failures: list[Failure] = []
        self._run: Run | None = None
        self._unwritten: tuple[Verdict, Progress] | None = None
        self._doubt: tuple[tuple[str, ...], float] | None = None  # about these handlers, until then
        self._stalls = 0  # waits for a broker or a straggler
        self._pending: Task | Timer | None = None  # the write or the wait that is under way
        self.admission = parts.admission(self, intake, parts.crew) if parts.admission else None
        intake.unsettled[delivery] = self
        self.attempt = first_attempt(delivery, not self._lanes.add(self), intake.rules)
        if self.attempt.postponements:
            self.results = {at: HandlerResult(at[1]) for at in delivery.progress.succeeded}

    def start(self) -> None:
        """Its turn has come."""
        delivery, intake, crew = self.delivery, self._intake, self._parts.crew
        if (delivery.revoked or self._parts.is_stopping) and not self._is_with_a_batch():
            return self.hold()
        if self._unwritten:
            self._enter(WRITING)
            crew.tasks.start(self._write(*self._unwritten), intake.context.copy())
            return None
        if self._doubt and self._is_in_doubt():
            return self._stall(longest=0.1)
        straggler = self._straggler_ahead() if crew.watchdog.stragglers else None
        if straggler and not crew.watchdog.overdue_by(straggler):
            return self._stall(longest=1)
        if self.admission and not straggler and not self.admission.is_granted():
            self._enter(WAITING)
            self._lanes.park(self, keeps_key=True)
            if intake.outlets.on_wait:
                intake.outlets.on_wait()
            return None
        self._enter(RUNNING)
        self._run = run = Run(self, delivery, intake, crew, self.runs_alone)
        if intake.telemetry:
            facts = intake.rules.source, self.events[0], delivery.id, self.attempt.number
            run.trace = Trace(intake.telemetry, intake.context, *facts)
        return (
            run.refuse(straggler.handler.name, self._behind(straggler))
            if straggler
            else run.start()
        )

    def hold(self, *, even_if_running: bool = True) -> None:
        """Give the message back as it came."""
        if self.state is SETTLED:
            return
        if not even_if_running and (self.state in (RUNNING, WRITING) or self._is_with_a_batch()):
            return
        if self._pending:
            self._pending.cancel()
        if self._run:
            self._run.cut_off()
        if self.verdict:  # Its dead letter is confirmed, and only a hook was still running.
            return self._settle(self.verdict)
        verdict = self._verdict(HOLD)
        verdict.failures = verdict.failures or self._earlier_failures
        self._settle(verdict)

    def decode_afresh(self) -> None:
        """A handler may have changed a list or a dict of the event."""
        self.events, _ = read(self.delivery, self._parts.decoder, self._intake.rules)

    def _is_with_a_batch(self) -> bool:
        """Its batch is running, or has left it nothing to do but to be settled."""
        admission = self.admission
        is_done = admission and admission.has_all_results and not (self._unwritten or self._pending)
        return bool(admission and (admission.is_in_a_call or is_done))

    def _enter(self, state: State) -> None:
        assert state in _NEXT_STATES[self.state], f"{self.state} to {state}"
        if self.state is WAITING:
            self._parts.crew.outages.waiters.pop(self.wake, None)
        self.state = state

    def _straggler_ahead(self) -> Call | None:
        straggler = self._parts.crew.watchdog.straggler_ahead_of(self.key, self.events[0].event_id)
        return straggler if any(event.handlers for event in self.events) else None

    def _behind(self, straggler: Call) -> Exception:
        """Its own event fails. Later ones are not at fault, and wait as in an outage."""
        text = f"{straggler.handler.name} ran out of time on this key, and has still not returned"
        is_later = straggler.decoded.event_id != self.events[0].event_id
        waited = self._parts.crew.watchdog.overdue_by(straggler)
        return (
            NotYetError if is_later and waited < self._intake.rules.outage_limit else TimeoutError
        )(text)

    def acknowledge_if_done(self) -> bool:
        """Nearly every attempt ends here. Call it only once every handler has a result."""
        verdict = ack_if_all_succeeded(
            self.results, self.delivery, self.events[0], self.attempt.number
        )
        if verdict:
            self._settle(verdict)
        return verdict is not None

    async def conclude(self) -> None:
        """Decide about an attempt that was no plain success."""
        attempt, outages = self.attempt, self._parts.crew.outages
        attempt.seconds_left = self._intake.deadline - time.monotonic()
        attempt.names_a_type = bool(self.events[0].event_type)
        attempt.is_revoked = self.delivery.revoked
        attempt.down_since = self._down_handlers() if outages.any_down else NO_PROGRESS.down_since
        if attempt.postponements:
            timeouts = (each.timeout for event in self.events for each in event.handlers)
            attempt.longest_timeout = max(timeouts, default=math.inf)
        decision = decide(self.results.values(), attempt, self._intake.rules)
        if decision.outcome is Outcome.DEAD_LETTERED and self._begins_to_doubt():
            return self._stall(longest=0.1)
        attempt.asked += decision.is_asked
        if decision.outcome is Outcome.POSTPONED and not decision.is_asked:
            decision = self._spread(decision)
        verdict = self._verdict(decision)
        if not verdict.failures or decision.outcome in (Outcome.LOGGED, Outcome.HELD):
            return self._settle(verdict)
        # It has run, and the process lives. But attempts in place start from 1 after each crash,
        # so a message that is fatal only on a later one must stay alone through them all.
        is_retried_here = decision.outcome is Outcome.RETRY and decision.is_in_place
        if not is_retried_here and not all(isinstance(e, NotYetError) for _, e in verdict.failures):
            self.runs_alone, self.delivery.crashes = False, 0
        if decision.outcome is Outcome.POSTPONED:
            attempt.postponements += 1
            self.results = successes_of(self.results)
        elif is_retried_here:
            attempt.number, attempt.postponements, attempt.in_place = attempt.number + 1, 0, True
            self.results = {}
        if not decision.is_in_place:
            self._enter(WRITING)
            return await self._write(verdict, self._progress_after(decision))
        return self._wait_in_hand(verdict, is_retried_here or decision.is_asked)

    def _begins_to_doubt(self) -> bool:
        """A process that meets a last attempt first, as after a restart, cannot know of an outage
        yet. So the dead letter waits a moment for what other events show, and is decided again.
        """
        handlers = self._run.first_failures if self._run else ()
        errors = [it.error for it in self.results.values() if it.error is not None]
        if not handlers or all(map(is_permanent, errors)):
            return False
        self._doubt = (
            handlers,
            time.monotonic() + min(_DOUBT_SECONDS, self.attempt.seconds_left / 4),
        )
        return self._is_in_doubt()

    def _is_in_doubt(self) -> bool:
        assert self._doubt
        handlers, until = self._doubt
        more_may_come = self._intake.rules.is_worker or self._lanes.busy_count > 1
        is_open = any(map(self._parts.crew.outages.may_be_going_down, handlers))
        return more_may_come and is_open and time.monotonic() < until

    def _down_handlers(self) -> dict[str, float]:
        down = self._parts.crew.outages.down() if self._intake.rules.outage_limit else {}
        failed = (it.handler for it in self.results.values() if it.error is not None)
        return {name: down[name] for name in failed if name in down}

    def _spread(self, decision: Decision) -> Decision:
        """In an outage, events come back in turn, so that there is always one for a probe."""
        import random  # Few cold starts need it.

        outages, down = self._parts.crew.outages, self.attempt.down_since
        delay = outages.wait_for(down, self.events[0].event_id)
        # At random, or the worker that postponed it could be the one to get it back every time.
        delay = delay or decision.delay * random.uniform(0.7, 1)  # noqa: S311
        return msgspec.structs.replace(decision, delay=delay)

    def _progress_after(self, decision: Decision) -> Progress:
        attempt = self.attempt
        lasting = attempt.down_since, attempt.asked, self.delivery.progress.replayed
        if decision.outcome is not Outcome.POSTPONED:
            return Progress(attempt.number + 1, 0, (), *lasting)
        return Progress(attempt.number, attempt.postponements, tuple(self.results), *lasting)

    def _wait_in_hand(self, verdict: Verdict, is_for_a_set_time: bool) -> None:
        rules = self._intake.rules
        if self.admission and rules.waits_keep_the_key:
            self.admission.will_run_again()
        self._earlier_failures, self._doubt = verdict.failures, None
        # What has been reported with this verdict is not reported with the next one again.
        self.results = {at: HandlerResult(at[1]) for at in self.results}
        self.decode_afresh()
        self._enter(WAITING)
        self._lanes.park(self, keeps_key=rules.waits_keep_the_key)
        if self.attempt.down_since and not is_for_a_set_time:
            self._parts.crew.outages.waiters[self.wake] = None
        self._sleep(verdict.delay, self._parts.clock if is_for_a_set_time else _REAL_CLOCK, verdict)

    async def _write(self, verdict: Verdict, progress: Progress) -> None:
        if self.state is SETTLED:
            return
        self._unwritten, self._pending = (verdict, progress), asyncio.current_task()
        rules, outlets = self._intake.rules, self._intake.outlets
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT):
                if verdict.cause and outlets.dead_letter:
                    await outlets.dead_letter(self.delivery, verdict.cause)
                elif outlets.redeliver:
                    await outlets.redeliver(self.delivery, verdict.delay, progress)
        except (Exception, asyncio.CancelledError) as error:  # A client may cancel its own waits.
            if self.state is SETTLED:
                return
            log.log(
                logging.DEBUG if self._has_failed_a_write else logging.WARNING,
                "the %s of %s was not written, so the message stays unacknowledged: %s",
                *("dead letter" if verdict.cause else "retry", one_line(verdict.event_id)),
                describe(error),
            )
            self._has_failed_a_write = True
            if rules.is_worker:
                return self._stall(longest=10)
            verdict.outcome, verdict.cause = Outcome.RETRY, None
        if self.state is SETTLED:
            return
        if verdict.cause:
            log_dead_letter(verdict.cause, verdict.failures, self._parts.manifest.name)
            for name, _ in verdict.failures:
                self._parts.crew.outages.forget(name, verdict.event_id)
            if hooks := self._parts.manifest.dead_letter_hooks:
                from .hooks import announce

                self.verdict, group = verdict, rules.source.group or self._parts.manifest.name
                with suppress(asyncio.CancelledError):
                    await announce(verdict.cause.letter_of(self.delivery, group), hooks)
                return self.hold()
        elif rules.source.ordered:
            for later in list(self._lanes.behind(self)):
                if later.delivery in self._intake.unsettled:
                    later.hold()
        self._settle(verdict)

    def _stall(self, longest: float) -> None:
        self._stalls += 1
        self._enter(WAITING)
        self._lanes.free_slot(self)
        self._sleep(backoff(self._stalls, longest), _REAL_CLOCK, None)

    def _sleep(self, delay: float, clock: Clock, verdict: Verdict | None) -> None:
        self._pending = clock.call_later(delay, self.wake)
        self._report(verdict)
        if self._parts.is_stopping or self.delivery.revoked:
            self.hold()

    def wake(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._enter(QUEUED)
        self._pending = None
        self._lanes.resume(self)

    def _settle(self, verdict: Verdict) -> None:
        self._enter(SETTLED)
        self.verdict, self._pending = verdict, None
        if self.admission and verdict.outcome is Outcome.HELD:
            self.admission.will_run_again()
        self._lanes.remove(self)
        self._intake.forget(self.delivery)
        self._report(verdict)
        self.admission = None  # It points back here, and the cycle would keep the message's body.

    def _report(self, verdict: Verdict | None) -> None:
        """The end of a turn."""
        intake, run, self._run = self._intake, self._run, None
        if self.admission:
            self.admission.end_turn()
        if run:
            run.end(verdict)
        if verdict and intake.telemetry:
            label = self._parts.manifest.label_of(verdict.event_type)
            intake.telemetry.count(intake.rules.source, verdict, label)
        if verdict and intake.outlets.report:
            try:
                intake.outlets.report(verdict)
            except Exception as error:
                self._parts.crew.tasks.fail(error)

    def _verdict(self, decision: Decision) -> Verdict:
        number, rules = self.attempt.number, self._intake.rules
        return verdict_of(decision, self.results, self.delivery, self.events, number, rules)
