"""What a broker implements. It translates; the engine decides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence

import msgspec

from ..codec.encoding import Message
from ..engine.values import Cause, Delivery, Source
from .address import Address
from .letters import DeadLetter

CONNECT_TIMEOUT = 5.0
SEND_TIMEOUT = 30.0


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    address: Address
    prefix: str = "events"
    group: str = ""
    sources: tuple[str, ...] = ()  # existing streams, queues or topics instead of the prefixed one
    dlq: str | None = None
    pending_idle_ms: int = 60_000
    concurrency: int = 32
    retry_delays: frozenset[float] = frozenset()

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
    @abstractmethod
    def scan(self) -> AsyncGenerator[list[DeadLetter]]:
        """The dead letters as of now, a page at a time, left in place."""

    @abstractmethod
    async def resend(self, letters: Sequence[DeadLetter]) -> None:
        """Deliver letters of the current page to their group again, from attempt 1."""

    @abstractmethod
    async def remove(self, letters: Sequence[DeadLetter]) -> None: ...


class Consumer(Sender):
    """It may also be a `DeadLetterWriter`, and any of the three below."""

    source: Source
    capacity: int  # how many deliveries may be unsettled at once

    @abstractmethod
    async def subscribe(self) -> None: ...

    @abstractmethod
    async def fetch(self, limit: int) -> list[Delivery]:
        """Return at once if there is anything, else within about a second. `limit` may be 0."""

    @abstractmethod
    async def ack(self, deliveries: Sequence[Delivery]) -> None: ...

    @abstractmethod
    async def is_drained(self) -> bool:
        """Whether nothing is left for the group, waiting retries included."""


class Redelivers(ABC):
    """A consumer whose source can delay one message. All others retry in place."""

    @abstractmethod
    async def retry(self, delivery: Delivery, delay: float) -> None:
        """Deliver it again after `delay`, to this group alone."""


class Leases(ABC):
    """A consumer whose deliveries go to another worker unless it renews them."""

    renew_every: float

    @abstractmethod
    async def renew(self) -> None: ...


class CountsCrashes(ABC):
    """A consumer that sets `Delivery.crashes`."""

    @abstractmethod
    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        """Make `crashed_alone` true of the next delivery, or no longer."""
