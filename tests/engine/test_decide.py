"""The contract's rules as tables: results, attempt and rules in, a decision out."""

import pytest
from msgspec.structs import replace

from eventsource_fn.app.errors import (
    NO_HANDLER,
    ClaimedElsewhereError,
    DeserializationError,
    NoHandlerError,
    NotYetError,
    PermanentError,
    ProcessCrashError,
    StoreUnreachableError,
)
from eventsource_fn.app.policy import RetryPolicy
from eventsource_fn.engine.decide import (
    Attempt,
    Rules,
    decide,
    first_attempt,
    is_for_another_group,
)
from eventsource_fn.engine.progress import Progress
from eventsource_fn.engine.values import MEMORY, Delivery, HandlerResult, Source

QUEUE = Source(system="queue")
BUS = Source(system="bus", group="orders", shared=True, remembers=True)
STREAM = replace(BUS, remembers=False, ordered=True, retry_in_place=True)
FIFO = replace(QUEUE, ordered=True)
TICKS = Source(system="schedule", retry_in_place=True, logs_failures=True)
DIRECT = replace(QUEUE, refuses_untyped=True)

OK = HandlerResult("a")
DEDUPED = HandlerResult("a", was_deduped=True)
FAILED = HandlerResult("b", ValueError())
TIMED_OUT = HandlerResult("b", TimeoutError())
PERMANENT = HandlerResult("c", PermanentError())
CLAIMED = HandlerResult("d", ClaimedElsewhereError())
UNKNOWN = HandlerResult(NO_HANDLER, NoHandlerError())
UNDECODABLE = HandlerResult(NO_HANDLER, DeserializationError())
NOT_RUN = HandlerResult("b", NotYetError())
NO_STORE = HandlerResult("b", StoreUnreachableError())
ELSEWHERE = HandlerResult(NO_HANDLER, NotYetError())
NEAR_MISS = HandlerResult(NO_HANDLER, NoHandlerError())
NEAR_MISS.error.is_near_miss = True
CRASHED = HandlerResult(NO_HANDLER, ProcessCrashError())


def group(*errors):
    return HandlerResult("e", ExceptionGroup("tasks", errors))


def worker(source=BUS, has_dlq=True, keeps_unknown=False, **policy):
    policy = RetryPolicy(**policy)
    return Rules.of(source, policy, is_worker=True, has_dlq=has_dlq, keeps_unknown=keeps_unknown)


def function(source=QUEUE, has_dlq=True, **policy):
    return Rules.of(source, RetryPolicy(**policy), is_worker=False, has_dlq=has_dlq)


def down(number, **others):
    return Attempt(number, down_since={"b": 0.0, "c": 0.0}, **others)


def in_place(number, **others):
    return Attempt(number, in_place=True, **others)


TABLE = {
    "all succeeded": [
        ([OK, OK], Attempt(), worker(), "acked"),
        ([OK], Attempt(9), function(), "acked"),
        ([DEDUPED], Attempt(), worker(), "acked"),
    ],
    "no ack on failure": [
        ([OK, FAILED], Attempt(), worker(), "retry 1"),
        ([FAILED, OK], Attempt(), function(), "retry 1"),
        ([FAILED], Attempt(9), function(has_dlq=False), "retry 60"),
        ([FAILED], Attempt(4), worker(QUEUE, has_dlq=False), "retry 8"),
    ],
    "memory logs": [
        ([FAILED], Attempt(), worker(MEMORY, has_dlq=False), "logged"),
        ([FAILED], Attempt(), function(MEMORY, has_dlq=False), "logged"),
    ],
    "retry then dead-letter": [
        ([FAILED], Attempt(2), worker(), "retry 2"),
        ([FAILED], Attempt(3), worker(), "retry 4"),
        ([FAILED], Attempt(4), worker(), "dead_lettered"),
        ([FAILED], Attempt(4), function(), "dead_lettered"),
        ([FAILED], Attempt(), worker(max_retries=0), "dead_lettered"),
        ([FAILED], Attempt(7), worker(max_retries=9999), "retry 60"),
        ([FAILED], Attempt(5000), worker(max_retries=9999), "retry 60"),
        ([FAILED], Attempt(3), worker(retry_delay=90), "retry 90"),
    ],
    "permanent": [
        ([OK, PERMANENT], Attempt(), worker(), "dead_lettered"),
        ([FAILED, PERMANENT], Attempt(), worker(), "retry 1"),
        ([group(PermanentError(), PermanentError())], Attempt(), worker(), "dead_lettered"),
        ([group(PermanentError(), ValueError())], Attempt(), worker(), "retry 1"),
        ([UNDECODABLE], Attempt(names_a_type=False), worker(), "dead_lettered"),
        ([CRASHED], Attempt(), worker(), "dead_lettered"),
        ([PERMANENT], Attempt(), function(has_dlq=False), "retry 1"),
    ],
    "order": [
        ([FAILED], in_place(2), worker(STREAM), "retry 2 in place"),
        ([FAILED], in_place(4), worker(STREAM), "dead_lettered"),
    ],
    "no handler": [
        ([UNKNOWN], Attempt(), worker(), "skipped"),
        ([UNKNOWN, OK], Attempt(), function(STREAM), "acked"),
        ([UNKNOWN], Attempt(), worker(QUEUE), "dead_lettered"),
        ([], Attempt(), worker(QUEUE), "skipped"),
        ([HandlerResult("a", NoHandlerError())], Attempt(), worker(), "dead_lettered"),
        ([UNDECODABLE], Attempt(names_a_type=False), function(DIRECT), "retry 1"),
        ([UNDECODABLE], Attempt(), function(DIRECT), "dead_lettered"),
    ],
    "time": [
        ([TIMED_OUT], Attempt(), worker(), "retry 1"),
        ([FAILED], in_place(1, seconds_left=2), function(STREAM), "retry 0.5 in place"),
        ([FAILED], in_place(3, seconds_left=2), function(STREAM), "retry 1 in place"),
        ([FAILED], in_place(1, seconds_left=-1), function(STREAM), "retry in place"),
    ],
    "another worker has the message": [
        ([FAILED], Attempt(4, is_revoked=True), worker(), "held"),
        ([OK], Attempt(is_revoked=True), worker(), "acked"),
    ],
    "another worker has the claim": [
        ([OK, CLAIMED], Attempt(4), worker(), "postponed 0.1"),
        ([CLAIMED], Attempt(postponements=5000), worker(QUEUE), "postponed 2 in place"),
        ([CLAIMED], Attempt(postponements=39, longest_timeout=10), worker(), "postponed 2"),
        ([CLAIMED], Attempt(postponements=40, longest_timeout=10), worker(), "retry 1"),
        ([CLAIMED], Attempt(postponements=3), function(), "postponed 0.8 in place"),
        ([CLAIMED], in_place(4, postponements=4), function(STREAM), "retry 8"),
        ([CLAIMED, FAILED], Attempt(), worker(), "retry 1"),
    ],
    "outages": [
        ([OK, FAILED], down(1), worker(), "retry 1"),
        ([FAILED], down(1), worker(QUEUE), "retry 1 in place"),
        ([FAILED], down(1), worker(max_retries=0), "postponed 0.1"),
        ([FAILED], down(1, postponements=1), worker(), "postponed 0.2"),
        ([FAILED], down(4), worker(), "postponed 0.1"),
        ([OK, NOT_RUN], down(2), worker(QUEUE), "postponed 0.1 in place"),
        ([NOT_RUN], down(2, in_place=True), worker(STREAM), "postponed 0.1 in place"),
        ([PERMANENT], down(1), worker(), "dead_lettered"),
        ([NOT_RUN, group(ValueError())], down(2), worker(), "retry 2"),
        ([FAILED], down(4), function(), "retry 8"),
        ([FAILED], down(2, in_place=True), function(STREAM), "retry 2"),
        ([NO_STORE], down(1), worker(), "postponed 0.1"),
        ([NO_STORE], Attempt(4), worker(), "dead_lettered"),
    ],
    "rolling deploys": [
        ([ELSEWHERE], Attempt(4), worker(), "postponed 0.1"),
        ([ELSEWHERE], in_place(1), worker(STREAM), "postponed 0.1 in place"),
        ([UNKNOWN], Attempt(), worker(keeps_unknown=True), "dead_lettered"),
        ([NEAR_MISS], Attempt(), worker(), "dead_lettered"),
    ],
    "schedules": [
        ([FAILED], in_place(3), worker(TICKS, has_dlq=False), "retry 4 in place"),
        ([FAILED], in_place(4), worker(TICKS, has_dlq=False), "logged"),
    ],
}


@pytest.mark.parametrize(
    ("results", "attempt", "rules", "expected"),
    [
        pytest.param(*row, id=f"{rule}-{number}")
        for rule, rows in TABLE.items()
        for number, row in enumerate(rows)
    ],
)
def test_the_decision(results, attempt, rules, expected):
    decision = decide(results, attempt, rules)
    words = [decision.outcome, decision.delay and f"{decision.delay:g}"]
    assert " ".join(filter(None, words)) + " in place" * decision.is_in_place == expected
    assert decide(results[::-1], attempt, rules) == decision


@pytest.mark.parametrize(
    ("rules", "count", "is_behind_another", "expected"),
    [
        (worker(), 3, True, Attempt(3)),
        (worker(STREAM), 1, False, in_place(1)),
        (function(STREAM), 1, False, in_place(1)),
        (function(STREAM, has_dlq=False), 1, False, Attempt(1)),
        (function(FIFO), 3, False, Attempt(3)),
        (function(FIFO), 1, True, Attempt(1)),
        (function(FIFO), 3, True, in_place(1)),
        (function(FIFO, has_dlq=False), 3, True, Attempt(3)),
    ],
)
def test_who_counts_attempts(rules, count, is_behind_another, expected):
    assert first_attempt(Delivery(b"", "id", attempt=count), is_behind_another, rules) == expected


def test_a_suspect_is_retried_in_place_where_deliveries_are_counted():
    suspect = Delivery(b"", "id", crashes=2)
    assert first_attempt(suspect, False, worker(QUEUE)).in_place
    assert not first_attempt(suspect, False, worker()).in_place


@pytest.mark.parametrize(("attempt", "postponements"), [(2, 7), (3, 0)])
def test_progress_counts_only_for_its_own_attempt(attempt, postponements):
    delivery = Delivery(b"", "id", attempt=attempt, progress=Progress(2, 7))
    assert first_attempt(delivery, False, worker()).postponements == postponements


@pytest.mark.parametrize(
    ("source", "replayed_for", "expected"),
    [(BUS, None, False), (BUS, "orders", False), (BUS, "billing", True), (QUEUE, "billing", False)],
)
def test_whose_replay_it_is(source, replayed_for, expected):
    headers = {"replay_for_group": replayed_for} if replayed_for else {}
    assert is_for_another_group(Delivery(b"", "id", headers), worker(source)) is expected
