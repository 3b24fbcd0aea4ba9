"""The values that pass between the engine and the brokers and shims."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import msgspec

from ..app.errors import (
    NO_HANDLER,
    DeserializationError,
    Failure,
    HandlerDispatchError,
    NotYetError,
    UnfinishedError,
    is_permanent,
)
from ..app.events import Event
from ..app.handlers import Handler
from ..app.text import clip, message_of, one_line
from ..codec.encoding import NO_HEADERS, Outgoing

# On a replayed message that other groups cannot be kept from seeing: the one group it is for.
REPLAY_GROUP = "replay_for_group"
REPLAY_COUNT = "dlq_replay_count"
_REPLAY_MARKS = (REPLAY_COUNT, "x-replayed-from-dlq")

_MESSAGE_BYTES = 1000
_FAILURES_BYTES = 4000
_LISTED_FAILURES = 20


class Source(msgspec.Struct, frozen=True, kw_only=True):
    """The facts about where deliveries come from that the engine's decisions depend on."""

    system: str  # OpenTelemetry's `messaging.system`
    name: str = ""  # the stream, queue or topic
    group: str = ""  # the consumer group, on a shared bus
    shared: bool = False  # every app sees every event, so other apps' types are skipped
    ordered: bool = False  # a failure holds back the later messages of its key
    retry_in_place: bool = False  # the source can neither delay nor count a single message
    remembers: bool = False  # it can delay a message without counting that, and keep its `Progress`
    logs_failures: bool = False  # there is no DLQ by design: a last failure is logged
    retries: bool = True  # if not, the first attempt is the last
    refuses_untyped: bool = False  # what names no type is a wrong call, and is not dead-lettered


MEMORY = Source(system="memory", name="memory", shared=True, logs_failures=True, retries=False)


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a postponed or retried message takes along. Brokers store it: see docs/formats.md."""

    attempt: int = 1  # the one to come
    postponements: int = 0  # within that attempt
    succeeded: tuple[tuple[int, str], ...] = ()  # the event's place in the message, and the handler
    down_since: Mapping[str, float] = {}  # by handler; in epoch seconds
    asked: int = 0  # how often a `RetryLater` has postponed it, over all attempts
    replayed: bool = False  # on a broker that replays the very message, to which no header is added

    @property
    def is_plain_retry(self) -> bool:
        """The attempt's number says it all."""
        return not (self.postponements or self.down_since or self.asked or self.replayed)


NO_PROGRESS = Progress()

# One crash is as likely a lost machine. After two, only running alone shows whose fault it is.
SUSPECT_CRASHES = 2


class Delivery(msgspec.Struct, eq=False):
    """One arrival of a message. It has no `ack`: only a verdict settles it."""

    body: bytes | None  # None is a tombstone
    id: str  # the transport's id or position, the same on every redelivery
    headers: Mapping[str, str] = NO_HEADERS
    attempt: int = 1
    key: Hashable | None = None  # the source's own key, on an ordered source
    receipt: Any = None  # whatever the broker or shim needs to carry out the verdict
    origin: str = ""  # what `id` is unique within, if it is not unique by itself
    crashes: int = 0  # earlier deliveries that ended with no verdict, where the broker knows
    crashed_alone: bool = False  # the last of those had the process to itself
    revoked: bool = False  # set by the broker once the message is no longer this worker's
    event: Event | None = None  # in place of a body, for an event that never left the process
    error: str | None = None  # why the shim could not extract a body
    progress: Progress = NO_PROGRESS
    source: str = ""  # its stream, queue or topic, where the `Source` may have several
    sent_at: object = None  # as the transport has it: a datetime, epoch (milli)seconds, or text

    @property
    def is_replayed(self) -> bool:
        return self.progress.replayed or any(name in self.headers for name in _REPLAY_MARKS)

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= SUSPECT_CRASHES

    @property
    def fallback_id(self) -> str:
        """The event's id, unless its body or envelope holds one."""
        return self.headers.get("event_id") or self.unique_id

    @property
    def unique_id(self) -> str:
        return f"{self.origin}:{self.id}" if self.origin else self.id


class Outcome(StrEnum):
    ACKED = "acked"
    RETRY = "retry"
    POSTPONED = "postponed"  # it comes back later, and has used no attempt
    DEAD_LETTERED = "dead_lettered"
    SKIPPED = "skipped"
    LOGGED = "logged"
    HELD = "held"  # not run, or cut off: it goes back as it came


# The outcomes after which a message may be acknowledged.
DONE = frozenset({Outcome.ACKED, Outcome.DEAD_LETTERED, Outcome.SKIPPED, Outcome.LOGGED})


class HandlerResult(msgspec.Struct, frozen=True):
    """What one call of a handler came to."""

    handler: str
    error: Exception | None = None
    emitted: tuple[Event, ...] = ()
    was_deduped: bool = False  # it was skipped, since it had succeeded before


class FailureDetail(msgspec.Struct, frozen=True):
    handler: str
    error_type: str
    message: str


class DeadLetter(msgspec.Struct, frozen=True, kw_only=True):
    """A dead letter of ours, of eventsource-py or of the platform. What it omits is empty."""

    event_id: str
    event_type: str
    position: str  # tells apart several dead letters of one event
    failed_at: datetime | None
    attempts: int | None
    error_type: str
    error_message: str
    failures: tuple[FailureDetail, ...]
    group: str
    body: bytes
    headers: Mapping[str, str]  # with the broker's own dead-letter fields
    not_replayable: str | None = None  # the reason
    receipt: Any = None

    @property
    def handlers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(failure.handler for failure in self.failures))


class Cause(msgspec.Struct, frozen=True, kw_only=True):
    """Why a message is dead-lettered, small enough for any broker's headers."""

    reason: str
    error_type: str
    message: str
    failures: tuple[FailureDetail, ...]
    attempts: int
    event_id: str
    event_type: str
    timestamp: str

    @classmethod
    def of(cls, failures: list[Failure], attempts: int, event_id: str, event_type: str) -> Cause:
        error = failures[0][1] if len(failures) == 1 else HandlerDispatchError(failures)
        if isinstance(error, DeserializationError):
            reason = "deserialization_error"
        else:
            reason = "permanent_error" if is_permanent(error) else "max_retries_exceeded"
        listed = failures[:_LISTED_FAILURES]
        return cls(
            reason=reason,
            error_type=clip(type(error).__name__, 100),
            message=clip(message_of(error), _MESSAGE_BYTES),
            failures=details(listed, min(_FAILURES_BYTES // len(listed), _MESSAGE_BYTES)),
            attempts=attempts,
            event_id=clip(event_id, 500),
            event_type=clip(event_type, 200),
            timestamp=datetime.now(UTC).isoformat(),
        )

    def brief(self) -> Cause:
        """For a message that leaves almost no room under its broker's size limit."""
        return msgspec.structs.replace(self, message=clip(self.message, 60), failures=())

    def letter_of(self, delivery: Delivery, group: str) -> DeadLetter:
        """As it was written. Only the broker knows its position."""
        return DeadLetter(
            event_id=self.event_id,
            event_type=self.event_type,
            position="",
            failed_at=datetime.fromisoformat(self.timestamp),
            attempts=self.attempts,
            error_type=self.error_type,
            error_message=self.message,
            failures=self.failures,
            group=group,
            body=delivery.body or b"",
            headers=delivery.headers,
        )

    def failures_json(self) -> str:
        return msgspec.json.encode(self.failures).decode()


def details(failures: list[Failure], limit: int = _MESSAGE_BYTES) -> tuple[FailureDetail, ...]:
    return tuple(
        FailureDetail(clip(name, 100), clip(type(e).__name__, 100), clip(message_of(e), limit))
        for name, e in failures
    )


class Verdict(msgspec.Struct, eq=False):
    """What the engine decided after one attempt."""

    outcome: Outcome
    delivery: Delivery
    event_type: str  # empty when the message names none
    event_id: str
    attempt: int
    handlers: tuple[Handler, ...]
    failures: list[Failure]
    emitted: tuple[Event, ...] = ()
    deduped: tuple[str, ...] = ()  # handlers skipped because they had succeeded before
    delay: float = 0.0  # until the retry
    is_in_place: bool = False  # the retry is the engine's own: the delivery stays in hand
    is_timed: bool = False  # `delay` is the policy's or the handler's wish, and should be kept to
    cause: Cause | None = None

    @property
    def is_only_a_wait(self) -> bool:
        """It was postponed with nothing to show: no handler has failed or emitted."""
        is_quiet = not self.emitted and all(isinstance(e, NotYetError) for _, e in self.failures)
        return self.outcome is Outcome.POSTPONED and is_quiet


class Readings(msgspec.Struct, frozen=True):
    """How a running app stands."""

    app: str
    in_hand: int
    backlog: int | None
    down: Mapping[str, bool]  # by handler


Publish = Callable[[Sequence[Outgoing]], Awaitable[None]]
WriteDeadLetter = Callable[[Delivery, Cause], Awaitable[None]]


async def publish_nowhere(emitted: Sequence[Outgoing]) -> None:
    """For an emulation with no bus to emit to. The verdict still lists the events."""


def raise_unless_done(verdicts: Sequence[Verdict]) -> None:
    """Raise one `HandlerDispatchError` for every message that may not be acknowledged."""
    undone = [verdict for verdict in verdicts if verdict.outcome not in DONE]
    failures = [failure for verdict in undone for failure in verdict.failures]
    if undone and not failures:
        failures = [
            (name, UnfinishedError(f"the deadline came before {one_line(v.event_id)} was handled"))
            for v in undone
            for name in [each.name for each in v.handlers] or [NO_HANDLER]
        ]
    if failures:
        raise HandlerDispatchError(failures)
