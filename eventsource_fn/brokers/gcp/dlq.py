"""Read, replay and remove the messages of a group's dead-letter subscription."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from ...delivery.letters import DeadLetter
from ..letters import Replays
from ..port import DeadLetterBrowser, Settings
from . import wire
from .browsing import Browser
from .sender import PubSubSender


class PubSubDeadLetters(PubSubSender, DeadLetterBrowser):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.dlq = wire.last_part(self.names.dlq_subscription)
        self._browser = Browser(self.client, self.names.dlq_subscription)
        self._replays = Replays()

    async def scan(self) -> AsyncGenerator[list[DeadLetter]]:
        if not await self.client.subscription(self.names.dlq_subscription):
            return
        self._replays = Replays()
        async with aclosing(self._browser.pages()) as pages:
            async for page in pages:
                yield self._replays.without_those_back(map(wire.letter_of, page))

    async def resend(self, letters: Sequence[DeadLetter]) -> None:
        self._replays.note(letters)
        records = [wire.replay_of(letter, self.names.group) for letter in letters]
        await self.client.publish(self.names.topics[0], records)

    async def remove(self, letters: Sequence[DeadLetter]) -> None:
        await self._browser.remove([letter.receipt for letter in letters])
