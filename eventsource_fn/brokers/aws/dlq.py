"""Read, replay and remove the messages of a queue's DLQ."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import AsyncGenerator, Sequence
from itertools import islice

from ...app.errors import BrokerError, ConfigurationError
from ...app.text import one_line
from ...delivery.letters import DeadLetter
from ..letters import Replays
from ..port import DeadLetterBrowser, Settings
from . import wire
from .sender import SqsSender

log = logging.getLogger("eventsource_fn")

# SQS may answer a receive with nothing although it has messages.
_MOST_FRUITLESS = 4


class SqsDeadLetters(SqsSender, DeadLetterBrowser):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._dlq = settings.dlq or ""
        self._removed_in_all = 0
        self._other_queues: set[str] = set()
        self._removed: set[str] = set()  # of the current page
        self._replays = Replays()

    async def connect(self) -> None:
        if not self._dlq:
            policy = (await self.attributes_of(self.destination))["RedrivePolicy"]
            if not policy:
                raise ConfigurationError(
                    f"{self.destination} has no redrive policy: give the source queue as the "
                    "broker, and name its DLQ with --dlq if need be"
                )
            self._dlq = policy["deadLetterTargetArn"]
        self.dlq = wire.name_of(self._dlq)

    async def scan(self) -> AsyncGenerator[list[DeadLetter]]:
        """SQS cannot browse: messages are received, kept invisible, and shown again at the end."""
        left = await self._count()
        hide_for = min(60 + left // 10, 43_000)
        seen: set[int] = set()
        fruitless = 0
        self._replays = Replays()
        self._removed_in_all = 0
        with tempfile.TemporaryFile("w+") as handles:
            try:
                while fruitless < (_MOST_FRUITLESS if len(seen) < left else 1):
                    messages = await self.receive(self._dlq, 10, hide_for, 1)
                    page = [wire.letter_of(self._dlq, message) for message in messages]
                    fresh = [letter for letter in page if hash(letter.position) not in seen]
                    seen.update(hash(letter.position) for letter in fresh)
                    fruitless = 0 if fresh else fruitless + 1
                    self._removed.clear()
                    try:
                        yield self._replays.without_those_back(filter(self._is_ours, fresh))
                    finally:
                        kept = {letter.receipt.handle for letter in page} - self._removed
                        handles.writelines(f"{handle}\n" for handle in kept)
                if len(seen) < left:
                    await self._report_a_shortfall(len(seen), left)
            finally:
                handles.seek(0)
                while batch := [text.strip() for text in islice(handles, 1000)]:
                    await self.hide(self._dlq, batch, 0)

    async def resend(self, letters: Sequence[DeadLetter]) -> None:
        is_fifo = self.destination.endswith(".fifo")
        self._replays.note(letters)
        await self.send_entries([wire.replay_entry(letter, is_fifo) for letter in letters])

    async def remove(self, letters: Sequence[DeadLetter]) -> None:
        handles = [letter.receipt.handle for letter in letters]
        await self.delete(self._dlq, handles)
        self._removed.update(handles)
        self._removed_in_all += len(handles)

    async def _count(self) -> int:
        return int((await self.attributes_of(self._dlq))["ApproximateNumberOfMessages"])

    async def _report_a_shortfall(self, seen: int, expected: int) -> None:
        if self._dlq.endswith(".fifo") and seen > self._removed_in_all:
            log.warning(
                "%d more dead letters wait behind these: a FIFO queue shows no more of a group "
                "until its first ones are replayed or purged",
                expected - seen,
            )
        # The first count was approximate, so only letters that are still there are missing.
        elif visible := await self._count():
            raise BrokerError(
                f"{wire.name_of(self._dlq)} handed over only {seen} dead letters, and has about "
                f"{visible} more: run this again"
            )

    def _is_ours(self, letter: DeadLetter) -> bool:
        """Several queues may share one DLQ. Named as the broker itself, it shows all it has."""
        queue, origin = wire.name_of(self.destination), letter.headers.get(wire.ORIGINAL_QUEUE)
        if not origin or queue in (origin, wire.name_of(self._dlq)):
            return True
        if origin not in self._other_queues:
            self._other_queues.add(origin)
            log.info("leaving out the dead letters that came from the queue %s", one_line(origin))
        return False
