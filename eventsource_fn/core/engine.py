"""The one place that decides: ack, skip, retry, dead-letter, log or hold."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack

from .clock import Clock
from .decide import Attempt, Rules, decide, first_attempt, is_for_another_group, must_run_alone
from .decoding import Decoder, Work
from .dispatch import Dispatcher, log_failure
from .errors import (
    NO_HANDLER,
    DeserializationError,
    HandlerAbortedError,
    NoHandlerError,
    ProcessCrashError,
)
from .feed import Feed, Job
from .lanes import Lanes
from .messages import Cause, Delivery, HandlerResult, Outcome, Verdict
from .policy import backoff
from .text import describe, line

log = logging.getLogger("eventsource_fn")

# Looked up once: on Python 3.11 an enum's members are slow to reach.
_ACKED, _SKIPPED = Outcome.ACKED, Outcome.SKIPPED

_WRITE_TIMEOUT = 60.0


class Engine:
    """One per process, so that keys and the concurrency limit hold across invocations."""

    def __init__(
        self, decoder: Decoder, dispatcher: Dispatcher, concurrency: int, clock: Clock
    ) -> None:
        self._decode = decoder.decode
        self._dispatch = dispatcher.dispatch
        self._clock = clock
        self._real_clock = Clock()
        self._lanes = Lanes(concurrency, self._take_turn)

    @property
    def is_idle(self) -> bool:
        """Nothing is running or ready to run; retries may be waiting."""
        return self._lanes.is_idle

    async def run(self, feed: Feed, deliveries: Iterable[Delivery]) -> list[Verdict]:
        """The last verdict of each delivery, by the feed's deadline at the latest."""
        jobs = self.submit(feed, deliveries)
        try:
            await feed.settled(feed.deadline - time.monotonic())
        finally:
            self._cut_off(feed)
        return [job.verdict for job in jobs if job.verdict]

    def submit(self, feed: Feed, deliveries: Iterable[Delivery]) -> list[Job]:
        of = Rules.of_worker if feed.worker else Rules.of_function
        feed.rules = rules = of(feed.source, feed.policy, has_dlq=bool(feed.dead_letter))
        jobs = []
        for delivery in deliveries:
            works = self._decode(delivery)
            if is_for_another_group(delivery, rules):
                works = [Work(works[0].event_type, works[0].event_id, {})]
            key = _key_of(works[0]) if delivery.key is None else delivery.key
            job = Job(delivery, feed, works, 1, key, runs_alone=must_run_alone(delivery, rules))
            feed.jobs[job] = None
            jobs.append(job)
            attempt = first_attempt(delivery, not self._lanes.add(job), rules)
            job.attempt, job.in_place = attempt.number, attempt.in_place
        return jobs

    async def stop(self, feed: Feed, grace: float) -> None:
        """Start nothing more, and give what is running `grace` seconds."""
        feed.is_stopping = True
        for job in [job for job in feed.jobs if job.task is None]:
            self._hold(job)
        try:
            await feed.settled(grace)
        finally:
            self._cut_off(feed)

    def _cut_off(self, feed: Feed) -> None:
        for job in list(feed.jobs):
            self._hold(job)
            if job.task:
                job.task.cancel()

    async def _take_turn(self, job: Job) -> None:
        feed = job.feed
        try:
            if job.verdict is None:
                if job.delivery.revoked or feed.is_stopping or time.monotonic() > feed.deadline:
                    self._hold(job)
                elif job.unwritten:
                    await self._carry_out(job, job.unwritten)
                elif feed.telemetry or job.runs_alone:
                    await self._attempt_with_care(job)
                else:
                    await self._attempt(job)
        except asyncio.CancelledError as error:
            # Unless the job was cut off, one of its handlers cancelled this task.
            if job.verdict is None and not job.unwritten:
                job.failures = [(NO_HANDLER, HandlerAbortedError(describe(error)))]
                job.unwritten = self._decide(job)
            job.wait = 0, self._real_clock
        except Exception as error:
            # A fault of ours or of the observer's. Whoever waits for the feed raises it.
            feed.error, feed.is_stopping, feed.report = error, True, None
            feed.wake()
        if job.verdict is None and feed.is_stopping:
            self._hold(job)
        if job.verdict is None:
            self._wait(job)
        elif job.key is not None:
            job.after_threads(self._lanes.release)

    async def _attempt_with_care(self, job: Job) -> None:
        feed, delivery = job.feed, job.delivery
        async with AsyncExitStack() as stack:
            if feed.telemetry:
                job.span = stack.enter_context(
                    feed.telemetry.consume(feed.source, job.works[0], delivery.id, job.attempt)
                )
            if delivery.crashed_alone:
                job.works[0].error = ProcessCrashError(
                    f"the process died {delivery.crashes} times with this message in hand, "
                    "the last time while nothing else was running"
                )
            elif job.runs_alone and feed.worker:
                await stack.enter_async_context(feed.worker.alone(delivery))
            await self._attempt(job)

    async def _attempt(self, job: Job) -> None:
        outcome = _SKIPPED
        for work in job.works:
            if work.error:
                if not (job.feed.source.shared and isinstance(work.error, NoHandlerError)):
                    log_failure(NO_HANDLER, work.error, work, job.attempt)
                    job.failures.append((NO_HANDLER, work.error))
            elif work.handlers and job.verdict is None:
                outcome = _ACKED
                await self._dispatch(job, work)
        if job.verdict is not None:
            return
        if not job.failures:
            self._settle(job, _verdict(job, outcome))
        elif (verdict := self._decide(job)).outcome is Outcome.POSTPONED:
            job.only = frozenset(name for name, _ in job.failures)
            job.failures = []
            job.stalls += 1
            job.wait = verdict.delay, self._real_clock
        else:
            await self._carry_out(job, verdict)

    def _decide(self, job: Job) -> Verdict:
        attempt = Attempt(
            job.attempt, job.in_place, job.stalls, job.feed.deadline - time.monotonic()
        )
        results = [HandlerResult(*failure) for failure in job.failures]
        decision = decide(results, attempt, job.feed.rules)
        verdict = _verdict(job, decision.outcome)
        verdict.delay, verdict.is_in_place = decision.delay, decision.is_in_place
        if decision.outcome is Outcome.DEAD_LETTERED:
            verdict.cause = Cause.of(
                job.failures, job.attempt, verdict.event_id, verdict.event_type
            )
        return verdict

    async def _carry_out(self, job: Job, verdict: Verdict) -> None:
        feed, delivery = job.feed, job.delivery
        if delivery.revoked:
            return self._hold(job)
        if verdict.is_in_place:
            return self._retry_in_place(job, verdict)
        job.unwritten = verdict
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT):
                if verdict.cause and feed.dead_letter:
                    await feed.dead_letter(delivery, verdict.cause)
                elif verdict.outcome is Outcome.RETRY and feed.worker:
                    await feed.worker.retry(delivery, verdict.delay)
        except Exception as error:
            what = "dead letter" if verdict.cause else "retry"
            log.warning(
                "the %s of %s was not written, so the message stays unacknowledged: %s",
                *(what, line(verdict.event_id), describe(error)),
            )
            if feed.worker:
                job.stalls += 1
                job.wait = backoff(job.stalls), self._real_clock
                return None
            verdict.outcome, verdict.cause = Outcome.RETRY, None
        if job.verdict is None:
            self._settle(job, verdict)
        if verdict.outcome is Outcome.RETRY and feed.source.ordered:
            for later in self._lanes.behind(job):
                if later.feed is feed and later.verdict is None:
                    self._hold(later)

    def _retry_in_place(self, job: Job, verdict: Verdict) -> None:
        self._report(job, verdict)
        job.attempt += 1
        job.works = self._decode(job.delivery)  # A handler may have changed the event's lists.
        job.failures, job.emitted, job.deduped, job.only, job.stalls = [], (), (), None, 0
        job.unwritten, job.earlier = None, verdict.failures
        job.wait = verdict.delay, self._clock

    def _wait(self, job: Job) -> None:
        """The job keeps its key, but takes no execution slot."""

        def resume() -> None:
            if job.resume is resume:
                job.resume = None
                job.after_threads(self._lanes.resume)

        assert job.wait
        (delay, clock), job.resume = job.wait, resume
        clock.call_later(delay, resume)

    def _hold(self, job: Job) -> None:
        """Give the message back as it came. Its key is freed when the job's turn comes."""
        verdict = _verdict(job, Outcome.HELD)
        verdict.failures = list(job.failures or job.earlier)
        self._settle(job, verdict)
        if job.resume:
            job.resume()

    def _settle(self, job: Job, verdict: Verdict) -> None:
        feed = job.feed
        job.verdict = verdict
        del feed.jobs[job]
        if not feed.jobs:
            feed.wake()
        if feed.report or feed.telemetry:
            self._report(job, verdict)

    def _report(self, job: Job, verdict: Verdict) -> None:
        feed = job.feed
        if feed.telemetry:
            feed.telemetry.count(feed.source, verdict, job.span)
            job.span = None
        if feed.report:
            feed.report(verdict)


def _key_of(work: Work) -> str | None:
    try:
        key = None if work.event is None else work.event.ordering_key
    except Exception as error:
        work.error = DeserializationError(f"ordering_key raised {describe(error)}")
        return None
    return None if key is None else str(key)


def _verdict(job: Job, outcome: Outcome) -> Verdict:
    work = job.works[0]
    return Verdict(
        outcome,
        job.delivery,
        work.event_type,
        work.event_id,
        job.attempt,
        work.names,
        job.failures,
        job.emitted,
        job.deduped,
    )
