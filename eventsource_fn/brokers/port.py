"""What a broker implements. It translates; the engine decides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence

import msgspec

from ..codec.encoding import Message
from ..delivery.letters import Cause, DeadLetter
from ..delivery.values import DONE, Delivery, Source, Verdict
from .address import Address

CONNECT_TIMEOUT = 5.0
SEND_TIMEOUT = 30.0

MOST_BYTES_IN_HAND = 64 * 2**20
MOST_IN_HAND = 10_000  # with those that wait for a handler, a key or a time


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    address: Address
    prefix: str = "events"
    group: str = ""
    sources: tuple[str, ...] = ()  # existing streams, queues or topics instead of the prefixed one
    dlq: str | None = None
    pending_idle_ms: int = 60_000
    concurrency: int = 32  # of the handler that has the most slots
    retry_delays: frozenset[float] = frozenset()
    ordered: bool = False
    types: frozenset[str] = frozenset()  # those that this worker handles

    @property
    def prefetch(self) -> int:
        return 8 * self.concurrency


class Client(ABC):
    """Connects when it is first used, and again whenever it has to."""

    @abstractmethod
    def __init__(self, settings: Settings) -> None: ...

    @abstractmethod
    async def connect(self) -> None:
        """Raise `BrokerError` within seconds if its work cannot be done."""

    @abstractmethod
    async def close(self) -> None:
        """A consumer also hands back whatever it has not acknowledged."""


class Sender(Client):
    system: str
    destination: str

    @abstractmethod
    async def send(self, messages: Sequence[Message]) -> None:
        """Return once the broker has confirmed them all, in this order."""


class DeadLetterWriter(Client):
    dlq: str | None  # its name; None if it turns out that there is none

    @abstractmethod
    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        """Return once the dead letter is confirmed. The delivery may be another source's."""


class DeadLetterBrowser(Client):
    dlq: str | None

    @abstractmethod
    def scan(self) -> AsyncGenerator[list[DeadLetter]]:
        """The dead letters as of now, a page at a time, left in place."""

    @abstractmethod
    async def resend(self, letters: Sequence[DeadLetter]) -> None:
        """Deliver letters of the current page to their group again, from attempt 1.

        The copy keeps the header `LETTER_PROGRESS`, if the letter still has it.
        """

    @abstractmethod
    async def remove(self, letters: Sequence[DeadLetter]) -> None: ...


class Status(msgspec.Struct, kw_only=True):
    """A group's counts. None is what its broker cannot tell."""

    backlog: int
    in_hand: int | None = None
    waiting_retries: int | None = None
    dead_letters: int
    oldest_age: float | None = None  # in seconds, of what the group has not finished
    workers: int | None = None
    note: str | None = None


class Inspector(Client):
    """Looks at a group, and takes no message from it."""

    sees_in_hand = True  # whether `backlog` has the messages that workers have in hand

    @abstractmethod
    async def backlog(self) -> int:
        """How many messages the group has yet to finish. Cheap enough to ask again and again."""

    @abstractmethod
    async def status(self) -> Status: ...


class Consumer(Sender):
    """It may also be a `DeadLetterWriter`, and any of those below."""

    source: Source
    prefetch: int  # how many calls a handler should have ready
    extend_every: float = math.inf  # in seconds
    # False if a crash also counts against messages that were not in hand.
    blames_only_the_hand = True

    @abstractmethod
    async def subscribe(self) -> None:
        """Check and declare what is needed, but take no message yet."""

    async def join(self) -> None:
        """The app is up. Return once the rest of the group can know of this worker."""

    @abstractmethod
    async def fetch(self, limit: int) -> list[Delivery]:
        """Return at once if there is anything, else within about a second. `limit` may be 0."""

    @abstractmethod
    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        """Acknowledge those that are done. Deliver a retry or a postponement again after its
        `delay`, to this group alone, unless it is in place. `close` hands back all others.
        """

    async def extend(self) -> None:
        """Keep what is in hand from going to another worker, and revoke what has."""

    def keeps_progress_of(self, verdict: Verdict) -> bool:
        """Whether `settle` keeps it with the message. If not, it goes to the store."""
        return False

    @property
    def is_holding_back(self) -> bool:
        """Whether it has paused a part of its source, since too much of that is unfinished."""
        return False

    @abstractmethod
    async def is_drained(self) -> bool:
        """Whether nothing is left for the group, waiting retries included."""


def done_among(verdicts: Sequence[Verdict]) -> list[Delivery]:
    return [verdict.delivery for verdict in verdicts if verdict.outcome in DONE]


class TellsTypes(ABC):
    """A consumer that tells its group `Settings.types` for as long as it lives."""

    answers_last = 0.25  # seconds. A new worker waits so long in `join`, if there are others.

    @property
    def can_tell(self) -> bool:
        """If not, a type with no handler here may have one elsewhere, and so is not skipped."""
        return True

    @abstractmethod
    async def is_handled(self, event_type: str) -> bool:
        """Whether any live worker of the group handles the type, or `ANY_TYPE`."""


class Rebalances:
    """A consumer that has to give deliveries up to other workers, and is told so beforehand."""

    # Set by the worker. Returns once they are settled and acknowledged, or it has waited enough.
    give_up: Callable[[Sequence[Delivery]], Awaitable[None]]


class Trims(ABC):
    """A consumer whose source keeps what is finished until someone removes it."""

    @abstractmethod
    async def trim(self, seconds: float) -> None:
        """Remove what is older, but nothing that any group has yet to finish."""


class CountsCrashes(ABC):
    """A consumer that sets `Delivery.crashes`."""

    @abstractmethod
    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        """Make a crash show in the next delivery's `crashed_alone` or `crashed_alone_once`."""
