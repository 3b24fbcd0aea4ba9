"""Read, replay and remove the messages of a group's dead-letter queue."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from ..letters import DeadLetter
from ..port import DeadLetterBrowser
from . import wire
from .link import Link, parcel_from
from .sender import RabbitSender

_PAGE = 200
_SILENCE = 2.0


class RabbitDeadLetters(RabbitSender, DeadLetterBrowser):
    async def scan(self) -> AsyncGenerator[list[DeadLetter]]:
        """Takes each message without acknowledging it; closing the channel puts them all back."""
        left = await self.count(self.names.dlq)
        link = Link(self.address)
        try:
            while left > 0:
                async with link.using(f"read {self.names.dlq} on") as channel:
                    page = await self._take(channel, min(left, _PAGE))
                if not page:
                    return  # Someone else has taken the rest.
                left -= len(page)
                yield [wire.letter_of(parcel_from(message)) for message in page]
        finally:
            await link.close()

    async def resend(self, letters: Sequence[DeadLetter]) -> None:
        default = self.names.sources[0]
        for queue, run in groupby(letters, lambda it: it.headers.get(wire.ORIGINAL_QUEUE, default)):
            await self.publish([wire.replay_copy(letter) for letter in run], queue=queue)

    async def remove(self, letters: Sequence[DeadLetter]) -> None:
        with self.address.failing_to(f"remove from {self.names.dlq} on"):
            for letter in letters:
                await letter.receipt.channel.basic_ack(letter.receipt.tag)

    async def _take(self, channel: Any, count: int) -> list[Any]:
        # A consumer per page: its prefetch is all that keeps the broker from sending everything.
        arrived: asyncio.Queue[Any] = asyncio.Queue()
        await channel.basic_qos(prefetch_count=count)
        consumer = await channel.basic_consume(self.names.dlq, arrived.put)
        page: list[Any] = []
        with suppress(TimeoutError):
            while len(page) < count:
                async with asyncio.timeout(_SILENCE):
                    page.append(await arrived.get())
        await channel.basic_cancel(consumer.consumer_tag)
        return page
