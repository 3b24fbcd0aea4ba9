"""The results of one attempt, which may be spread over several postponements."""

from __future__ import annotations

from collections.abc import Sequence

from ..app.errors import NO_HANDLER
from ..codec.decoding import Decoded
from .decide import Decision, Rules, failures_of
from .values import Cause, Delivery, HandlerResult, Outcome, Verdict

# The place of the event in its message, and the handler's name.
Results = dict[tuple[int, str], HandlerResult]


def successes_of(results: Results) -> Results:
    return {at: it for at, it in results.items() if it.error is None and it.handler != NO_HANDLER}


def ack_if_all_succeeded(
    results: Results, delivery: Delivery, first: Decoded, attempt: int
) -> Verdict | None:
    """None unless handlers have run, and none has failed."""
    verdict = Verdict(
        Outcome.ACKED, delivery, first.event_type, first.event_id, attempt, first.handlers, []
    )
    for result in results.values():
        if result.error is not None:
            return None
        if result.emitted or result.was_deduped:
            _add(result, verdict)
    return verdict if results else None


def _add(result: HandlerResult, verdict: Verdict) -> None:
    verdict.emitted += result.emitted
    verdict.deduped += (result.handler,) if result.was_deduped else ()


def verdict_of(
    decision: Decision,
    results: Results,
    delivery: Delivery,
    events: Sequence[Decoded],
    attempt: int,
    rules: Rules,
) -> Verdict:
    """Of several events, it names the first that failed."""
    subject, failures = events[0], failures_of(results.values(), rules)
    if failures:
        failed = [at for at in sorted(results) if failures_of([results[at]], rules)]
        subject, failures = (
            events[failed[0][0]],
            failures_of(map(results.__getitem__, failed), rules),
        )
    event_type, event_id = subject.event_type, subject.event_id
    verdict = Verdict(
        decision.outcome, delivery, event_type, event_id, attempt, subject.handlers, failures
    )
    verdict.delay, verdict.is_in_place = decision.delay, decision.is_in_place
    verdict.is_timed = decision.is_timed
    for result in results.values():
        _add(result, verdict)
    if decision.outcome is Outcome.DEAD_LETTERED:
        verdict.cause = Cause.of(failures, attempt, event_id, event_type)
    return verdict
