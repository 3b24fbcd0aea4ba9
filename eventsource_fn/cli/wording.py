"""What becomes of a message, in its broker's own terms."""

from __future__ import annotations

from ..delivery.values import Outcome, Source, Verdict


def explain(verdict: Verdict, source: Source, dlq: str | None) -> str:
    delivery, attempt, wait = verdict.delivery, verdict.attempt, f"{verdict.delay:g} s"
    is_retry = verdict.outcome is Outcome.RETRY
    error = verdict.cause.error_type if verdict.cause else None
    to_dlq = f"to {dlq} with dlq_error_type={error}"
    match source.system:
        case _ if delivery.event:  # A tick, which did not come from the broker.
            return f"again in {wait}" if is_retry else ""
        case _ if verdict.outcome is Outcome.POSTPONED:
            return f"uses no attempt; back in about {round(verdict.delay, 1):g} s"
        case "redis" | "rabbitmq" if verdict.is_in_place:
            return f"not acknowledged; {'its key waits' if source.ordered else 'again in'} {wait}"
        case "redis" if is_retry:
            return f"no XACK: {delivery.id} left pending, reclaimed in {wait}"
        case "redis" if error:
            return f"XADD {dlq} dlq_error_type={error}, then XACK"
        case "redis":
            return f"XACK {delivery.id}" + " (reclaimed)" * (attempt > 1)
        case "rabbitmq" if is_retry:
            return f"copy with x-retry-count={attempt} waits {wait}, then ack"
        case "rabbitmq" if error:
            return f"to {dlq} with x-dlq-error-type={error}, then ack"
        case "rabbitmq":
            return "ack" + f" (x-retry-count={attempt - 1})" * (attempt > 1)
        case "kafka":
            place = f"partition {delivery.receipt.partition} offset {delivery.receipt.offset}"
            if is_retry:
                return f"{place} not committed; its key waits {wait}"
            return f"{to_dlq}; " * bool(error) + f"{place} done"
        case "gcp_pubsub" if is_retry:
            return f"no ack; its deadline is extended, and its key waits {wait}"
        case "gcp_pubsub":
            return f"{to_dlq}, then " * bool(error) + "ack"
        case "aws_sqs" if is_retry:
            then = "its group waits" if source.ordered else "visible again in"
            then = "stays in hand for" if verdict.is_in_place and not source.ordered else then
            return f"not deleted; {then} {wait}"
        case "aws_sqs":
            return f"{to_dlq}, then " * bool(error) + "deleted"
    return "swallowed: memory has no retry or DLQ" if verdict.outcome is Outcome.LOGGED else ""
