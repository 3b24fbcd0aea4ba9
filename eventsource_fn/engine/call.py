"""A call: one handler's work on one event, over all its attempts."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

import msgspec

from ..app.errors import NO_HANDLER, PermanentError, is_permanent
from ..app.handlers import Handler
from ..app.text import clip, message_of
from ..codec.encoding import Outgoing
from ..delivery.progress import CallProgress, LastError
from .decide import SUCCESS, CallResult, Decision, Reason, Step
from .dedupe import Claim

if TYPE_CHECKING:
    from .execution import Execution
    from .message import Message

# For an event that this worker has no handler for, or cannot decode. Such a call has its turn and
# its waits like any other, since the event may have to be left to another worker.
ABSENT = Handler(
    name=NO_HANDLER,
    function=NotImplementedError,
    event_classes=(),
    needs=(),
    is_async=True,
    timeout=float("inf"),
    dedupe=False,
    concurrency=256,
)

Line = tuple[object, Hashable]  # a lane and a key

_NO_DECISION = Decision(Step.WAIT)


class State(Enum):
    BLOCKED = auto()  # behind an earlier event of its key
    READY = auto()  # in its handler's queue
    RUNNING = auto()
    WAITING = auto()  # for the reason that its decision gives
    STOPPED = auto()  # it does not run again before its message is handed back
    GAVE_UP = auto()


BLOCKED, READY, RUNNING, WAITING, STOPPED, GAVE_UP = State


class Turn(msgspec.Struct, eq=False):
    """An event's place in the line of its key, in one lane."""

    line: Line
    message: Message
    calls: list[Call] = []  # those that have not succeeded
    is_in_line: bool = False
    is_closed: bool = False  # an earlier event of its line comes back, so none of its calls starts
    ahead: Turn | None = None
    behind: Turn | None = None


class Unsent(msgspec.Struct, eq=False):
    """What a handler emitted before it returned. Its calls succeed once that is confirmed."""

    emitted: Sequence[Outgoing]
    calls: list[Call]  # all those of a batch

    def attach(self) -> None:
        for call in self.calls:
            call.unsent = self

    def detach(self, call: Call) -> None:
        self.calls.remove(call)
        call.unsent = None


class Call(msgspec.Struct, eq=False):
    """A call that has succeeded is dropped, so there is no state for that."""

    message: Message
    place: int  # of its event in the message
    handler: Handler
    attempt: int
    arrival: int  # its number among all calls
    is_suspect: bool  # it may be what has killed the process, and so runs alone
    state: State = READY
    turn: Turn | None = None
    execution: Execution | None = None  # while it is running
    missing: str = ""  # the handler that its message's progress names, if this app lacks it
    claim: Claim | None = None
    unsent: Unsent | None = None
    batch_limit: int = 0  # while a batch that has failed is run in halves
    # The rest is about its failures.
    result: CallResult = SUCCESS
    decision: Decision = _NO_DECISION
    waits: int = 0  # within this attempt
    postponements: int = 0  # how often a `RetryLater` has postponed it
    due: float = 0.0  # on the engine's clock
    failed_at: float = 0.0  # like the next, in epoch seconds
    failing_since: float = 0.0
    is_first_failure: bool = False  # of this event, as far as this process knows
    is_probe: bool = False  # it may run although its handler is down

    @property
    def name(self) -> str:
        return self.missing or self.handler.name

    @property
    def is_active(self) -> bool:
        """Whether it is running, or will without a timer."""
        if self.state is WAITING:
            return self.decision.reason is Reason.RECHECK
        return self.state is not STOPPED and self.state is not GAVE_UP

    @property
    def is_retry(self) -> bool:
        return self.attempt > 1 or self.waits > 0

    @property
    def has_run_and_failed(self) -> bool:
        return self.result.error is not None and not self.result.obstacle

    @property
    def holds_key(self) -> bool:
        return self.state not in (WAITING, GAVE_UP) or self.decision.keeps_key

    def follow(self, decision: Decision, now: float) -> None:
        """Count what it has used, and leave the news for its message's next verdict."""
        self.decision, self.due, message = decision, now + decision.delay, self.message
        self.state = GAVE_UP if decision.step is Step.GIVE_UP else WAITING
        if decision.reason in (Reason.SPLIT, Reason.KEY, Reason.RECHECK):
            return
        message.attempt = max(message.attempt, self.attempt)
        message.failed = message.failed or []
        message.failed.append(self)
        message.has_changed, message.has_news, message.is_saved = True, True, False
        # It has run and the process is alive, so it is no longer a suspect. But attempts in place
        # start from 1 after a crash, and one that is fatal only on a later one must stay alone.
        if not self.result.obstacle and not (decision.is_in_place and decision.is_retry):
            self.is_suspect = False
        if decision.is_retry:
            self.attempt, self.waits = self.attempt + 1, 0
        elif decision.reason is Reason.RETRY_LATER:
            self.postponements, self.waits, self.failing_since = (
                self.postponements + 1,
                self.waits + 1,
                0,
            )
        else:
            self.waits += 1

    def progress(self, may_give_up: bool) -> CallProgress:
        gave_up = None
        # The next deployment may have a handler for the event, or may ignore it.
        may_give_up = may_give_up and self.name != NO_HANDLER
        if may_give_up and self.state is GAVE_UP and (error := self.result.error) is not None:
            text = clip(message_of(error), 1000)
            gave_up = LastError(clip(type(error).__name__, 100), text, is_permanent(error))
        due = self.due if self.decision.is_timed and self.state is not GAVE_UP else 0.0
        counts = self.attempt, self.waits, self.postponements
        times = round(due, 3) or 0, round(self.failing_since, 3) or 0
        return CallProgress(self.name, self.place, *counts, *times, gave_up)

    def restore(self, progress: CallProgress) -> None:
        self.attempt, self.waits, self.postponements = (
            progress.attempt,
            progress.waits,
            progress.postponements,
        )
        self.due, self.failing_since = progress.due, progress.failing_since
        if last := progress.gave_up:
            self.state, self.decision = GAVE_UP, Decision(Step.GIVE_UP)
            self.result = CallResult(_error_class(last.type, last.is_permanent)(last.message))


@functools.lru_cache(maxsize=256)
def _error_class(name: str, is_permanent: bool) -> type[Exception]:
    """Stands for an error that an earlier delivery met, so that the dead letter can name it."""
    return type(name.replace("\0", ""), (PermanentError if is_permanent else Exception,), {})
