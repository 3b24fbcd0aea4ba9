"""What becomes of a message: every rule of the contract that chooses, as pure functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import msgspec

from ..app.errors import (
    NO_HANDLER,
    ClaimedElsewhereError,
    Failure,
    NoHandlerError,
    NotYetError,
    StoreUnreachableError,
    asked_delay,
    is_permanent,
)
from ..app.policy import NO_RETRIES, RetryPolicy, backoff
from .dedupe import CLAIM_SECONDS
from .values import NO_PROGRESS, REPLAY_GROUP, Delivery, HandlerResult, Outcome, Source

# Four waits for another worker's dedupe claim take 1.5 s. A function is billed while it waits.
_POSTPONEMENTS_IN_A_FUNCTION = 4


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    """How the contract applies to one source, in a worker or in a function."""

    source: Source
    policy: RetryPolicy
    is_worker: bool  # it can wait: for a broker to confirm a write, or for an outage to end
    last_resort: Outcome  # after the last attempt: DEAD_LETTERED, LOGGED, or RETRY with no DLQ
    can_retry_in_place: bool
    waits_keep_the_key: bool  # while a message waits in hand, so do the later ones of its key
    skips_unknown: bool
    outage_limit: float  # 0 if outages are not waited out

    @classmethod
    def of(
        cls,
        source: Source,
        policy: RetryPolicy,
        *,
        is_worker: bool,
        has_dlq: bool,
        keeps_unknown: bool = False,
    ) -> Rules:
        last_resort = Outcome.LOGGED if source.logs_failures else Outcome.RETRY
        last_resort = Outcome.DEAD_LETTERED if has_dlq else last_resort
        return cls(
            source=source,
            policy=policy if source.retries else NO_RETRIES,
            is_worker=is_worker,
            last_resort=last_resort,
            # With no DLQ, retrying within an invocation would only delay the platform's retry.
            can_retry_in_place=is_worker or last_resort is not Outcome.RETRY,
            waits_keep_the_key=source.retry_in_place or source.ordered or not is_worker,
            skips_unknown=source.shared and not keeps_unknown,
            outage_limit=policy.outage_limit if has_dlq else 0,
        )


class Attempt(msgspec.Struct):
    """Where a message stands when its handlers have run."""

    number: int = 1
    in_place: bool = False  # a retry would be the engine's own, rather than the source's
    postponements: int = 0
    asked: int = 0
    seconds_left: float = math.inf
    names_a_type: bool = True
    is_revoked: bool = False
    longest_timeout: float = math.inf  # of its handlers
    down_since: Mapping[str, float] = NO_PROGRESS.down_since  # of the handlers that failed

    @property
    def is_first(self) -> bool:
        return self.number == 1 and not self.postponements


class Decision(msgspec.Struct, frozen=True):
    outcome: Outcome
    delay: float = 0.0
    is_in_place: bool = False  # the message stays in hand, and keeps its key, during the delay
    is_asked: bool = False  # by a `RetryLater`
    is_timed: bool = False


ACK, SKIP, HOLD = Decision(Outcome.ACKED), Decision(Outcome.SKIPPED), Decision(Outcome.HELD)


def decide(results: Iterable[HandlerResult], attempt: Attempt, rules: Rules) -> Decision:
    failures = failures_of(results, rules)
    if not failures:
        return ACK if any(result.handler != NO_HANDLER for result in results) else SKIP
    if attempt.is_revoked:
        return HOLD
    errors = [error for _, error in failures]
    policies = [rules.policy.of(handler) for handler, _ in failures]
    with_retries = [
        policy
        for policy, error in zip(policies, errors, strict=True)
        if attempt.number <= policy.max_retries and not is_permanent(error)
    ]
    asked = [delay for delay in map(asked_delay, errors) if delay is not None]
    delay = max(policy.delay_after(attempt.number) for policy in with_retries or policies)
    retry = Decision(Outcome.RETRY, max([delay, *asked]))
    if all(_is_excused(*failure, attempt, rules) for failure in failures):
        if asked and may_ask(attempt, rules):
            return _as_asked(max(asked), attempt, rules)
        return _without_blame(errors, retry, bool(with_retries), attempt, rules)
    if rules.source.refuses_untyped and not attempt.names_a_type:
        return retry
    if not with_retries and rules.last_resort is not Outcome.RETRY:
        return Decision(rules.last_resort)
    if not attempt.in_place:
        return Decision(Outcome.RETRY, retry.delay, is_timed=True)
    # The waits shrink so that all attempts fit into what is left of an invocation.
    waits_left = max(max(it.max_retries for it in policies) + 1 - attempt.number, 1)
    share = max(attempt.seconds_left / (waits_left + 1), 0)
    return Decision(Outcome.RETRY, min(retry.delay, share), True)


def may_ask(attempt: Attempt, rules: Rules) -> bool:
    # A function keeps no count of its own, but each postponement is one more delivery.
    return (
        attempt.asked if rules.is_worker else attempt.number - 1
    ) < rules.policy.max_postponements


def _as_asked(delay: float, attempt: Attempt, rules: Rules) -> Decision:
    if not rules.is_worker:
        return Decision(Outcome.RETRY, delay, is_timed=True)
    in_hand = attempt.in_place or not rules.source.remembers
    return Decision(Outcome.POSTPONED, delay, in_hand, is_asked=True)


def _is_excused(handler: str, error: Exception, attempt: Attempt, rules: Rules) -> bool:
    if asked_delay(error) is not None:
        return may_ask(attempt, rules)
    if isinstance(error, ClaimedElsewhereError):
        # Postponements last over a second each. A claim that outlasts both its handler's timeout
        # and a dead worker's lease is held by a thread that hangs, and may never be released.
        return attempt.postponements < attempt.longest_timeout + CLAIM_SECONDS
    if isinstance(error, NotYetError) and not isinstance(error, StoreUnreachableError):
        return True
    return handler in attempt.down_since and not is_permanent(error)


def _without_blame(
    errors: list[Exception], retry: Decision, has_retries: bool, attempt: Attempt, rules: Rules
) -> Decision:
    """None of the failures is the event's fault, so this is never a dead letter."""
    # A source that counts every delivery would use up the message's own limit.
    in_hand = attempt.in_place or not rules.source.remembers
    later = Decision(Outcome.POSTPONED, backoff(attempt.postponements + 1, longest=2), in_hand)
    if not rules.is_worker:
        is_a_claim = all(isinstance(error, ClaimedElsewhereError) for error in errors)
        return (
            later if is_a_claim and attempt.postponements < _POSTPONEMENTS_IN_A_FUNCTION else retry
        )
    has_run = not all(isinstance(error, NotYetError) for error in errors)
    if has_run and attempt.is_first and has_retries:
        return Decision(Outcome.RETRY, retry.delay, in_hand)
    return later


def failures_of(results: Iterable[HandlerResult], rules: Rules) -> list[Failure]:
    """On a shared bus, a type with no handler is another app's, and no failure."""
    return [
        (result.handler, result.error)
        for result in results
        if result.error is not None
        and not (
            rules.skips_unknown
            and result.handler == NO_HANDLER
            and isinstance(result.error, NoHandlerError)
            and not result.error.is_near_miss
        )
    ]


def first_attempt(delivery: Delivery, is_behind_another: bool, rules: Rules) -> Attempt:
    source, number, progress = rules.source, delivery.attempt, delivery.progress
    if not rules.can_retry_in_place:
        return Attempt(number)
    if source.ordered and is_behind_another and number > 1:
        # Whenever the message ahead of it failed, the source delivered this one again too and
        # counted that, though it never ran. So it starts from 1, and the engine does the counting.
        return Attempt(1, in_place=True)
    # Crashes have used up some of a suspect's deliveries, so its retries must not use more.
    in_place = source.retry_in_place or (not source.remembers and delivery.is_suspect)
    # A worker of version 0.1 counts an attempt, but leaves the progress as it was.
    postponements = progress.postponements if progress.attempt == number else 0
    return Attempt(number, in_place, postponements, progress.asked)


def is_for_another_group(delivery: Delivery, rules: Rules) -> bool:
    source = rules.source
    return source.shared and delivery.headers.get(REPLAY_GROUP, source.group) != source.group
