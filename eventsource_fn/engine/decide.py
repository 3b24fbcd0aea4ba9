"""What becomes of a message: every rule of the contract that chooses, as pure functions."""

from __future__ import annotations

import math
from collections.abc import Iterable

import msgspec

from ..app.errors import NO_HANDLER, ClaimedElsewhereError, Failure, NoHandlerError, is_permanent
from ..app.policy import NO_RETRIES, RetryPolicy, backoff
from .values import REPLAY_GROUP, Delivery, HandlerResult, Outcome, Source

# Four waits for another worker's dedupe claim take 1.5 s. A function is billed while it waits.
_POSTPONEMENTS_IN_A_FUNCTION = 4


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    """How the contract applies to one source, in a worker or in a function."""

    source: Source
    policy: RetryPolicy
    last_resort: Outcome  # after the last attempt: DEAD_LETTERED, LOGGED, or RETRY with no DLQ
    can_retry_in_place: bool
    most_postponements: float
    repeats_writes: bool  # a retry or dead letter that was not confirmed is written again

    @classmethod
    def of_worker(cls, source: Source, policy: RetryPolicy, *, has_dlq: bool) -> Rules:
        return cls(
            source=source,
            policy=policy if source.retries else NO_RETRIES,
            last_resort=_last_resort(source, has_dlq),
            can_retry_in_place=True,
            most_postponements=math.inf,
            repeats_writes=True,
        )

    @classmethod
    def of_function(cls, source: Source, policy: RetryPolicy, *, has_dlq: bool) -> Rules:
        last_resort = _last_resort(source, has_dlq)
        return cls(
            source=source,
            policy=policy if source.retries else NO_RETRIES,
            last_resort=last_resort,
            # With no DLQ, retrying within the invocation would only delay the platform's retry.
            can_retry_in_place=last_resort is not Outcome.RETRY,
            most_postponements=_POSTPONEMENTS_IN_A_FUNCTION,
            repeats_writes=False,
        )


class Attempt(msgspec.Struct):
    """Where a message stands when its handlers have run."""

    number: int = 1
    in_place: bool = False  # a retry would be the engine's own, rather than the source's
    postponements: int = 0
    seconds_left: float = math.inf
    names_a_type: bool = True
    is_revoked: bool = False


class Decision(msgspec.Struct, frozen=True):
    outcome: Outcome
    delay: float = 0.0
    is_in_place: bool = False  # the message stays in hand, and keeps its key, during the delay


ACK, SKIP, HOLD = Decision(Outcome.ACKED), Decision(Outcome.SKIPPED), Decision(Outcome.HELD)


def decide(results: Iterable[HandlerResult], attempt: Attempt, rules: Rules) -> Decision:
    errors = [error for _, error in failures_of(results, rules)]
    if not errors:
        return ACK if any(result.handler != NO_HANDLER for result in results) else SKIP
    if attempt.is_revoked:
        return HOLD
    policy = rules.policy
    retry = Decision(Outcome.RETRY, policy.delay_after(attempt.number))
    if all(isinstance(error, ClaimedElsewhereError) for error in errors):
        if attempt.postponements < rules.most_postponements:
            return Decision(Outcome.POSTPONED, backoff(attempt.postponements + 1, longest=2), True)
        return retry
    if rules.source.refuses_untyped and not attempt.names_a_type:
        return retry
    is_last = attempt.number > policy.max_retries or all(map(is_permanent, errors))
    if is_last and rules.last_resort is not Outcome.RETRY:
        return Decision(rules.last_resort)
    if not attempt.in_place:
        return retry
    # The waits shrink so that all attempts fit into what is left of an invocation.
    waits_left = max(policy.max_retries + 1 - attempt.number, 1)
    share = max(attempt.seconds_left / (waits_left + 1), 0)
    return Decision(Outcome.RETRY, min(retry.delay, share), True)


def failures_of(results: Iterable[HandlerResult], rules: Rules) -> list[Failure]:
    """On a shared bus, a type with no handler is another app's, and no failure."""
    return [
        (result.handler, result.error)
        for result in results
        if result.error is not None
        and not (
            rules.source.shared
            and result.handler == NO_HANDLER
            and isinstance(result.error, NoHandlerError)
        )
    ]


def first_attempt(delivery: Delivery, is_behind_another: bool, rules: Rules) -> Attempt:
    source = rules.source
    if not rules.can_retry_in_place:
        return Attempt(delivery.attempt)
    if source.ordered and is_behind_another and delivery.attempt > 1:
        # Whenever the message ahead of it failed, the source delivered this one again too and
        # counted that, though it never ran. So it starts from 1, and the engine does the counting.
        return Attempt(1, in_place=True)
    return Attempt(delivery.attempt, source.retry_in_place)


def must_run_alone(delivery: Delivery, rules: Rules) -> bool:
    """After this many crashes, only running by itself shows whether it is the cause."""
    return delivery.crashes > rules.policy.max_retries


def is_for_another_group(delivery: Delivery, rules: Rules) -> bool:
    source = rules.source
    return source.shared and delivery.headers.get(REPLAY_GROUP, source.group) != source.group


def _last_resort(source: Source, has_dlq: bool) -> Outcome:
    if has_dlq:
        return Outcome.DEAD_LETTERED
    return Outcome.LOGGED if source.logs_failures else Outcome.RETRY
