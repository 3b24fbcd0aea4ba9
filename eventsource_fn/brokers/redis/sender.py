"""Add entries to a stream."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from ...codec.encoding import Message
from ...engine.values import Cause, Delivery
from ..port import CONNECT_TIMEOUT, DeadLetterWriter, Sender, Settings
from . import wire
from .client import make_client


class RedisSender(Sender, DeadLetterWriter):
    system = "redis"

    def __init__(self, settings: Settings) -> None:
        self.address = settings.address
        self.names = wire.Names(settings)
        self.destination = self.names.sources[0]
        self.redis = make_client(settings.address)

    async def connect(self) -> None:
        with self.address.failing_to("connect to"):
            async with asyncio.timeout(CONNECT_TIMEOUT + 1):
                await self.redis.ping()

    async def send(self, messages: Sequence[Message]) -> None:
        with self.address.failing_to("publish to"):
            pipeline = self.redis.pipeline(transaction=False)
            for message in messages:
                pipeline.xadd(self.destination, wire.fields_of(message))
            # Its own exception would quote the whole command, event and all.
            for reply in await pipeline.execute(raise_on_error=False):
                if isinstance(reply, Exception):
                    raise reply

    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        with self.address.failing_to(f"write to {self.names.dlq} on"):
            fields = wire.dead_letter_fields(delivery, cause, self.names.group)
            await self.redis.xadd(self.names.dlq, fields)

    async def close(self) -> None:
        await self.redis.aclose()
