"""Add entries to a stream."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from typing import Any

from redis.exceptions import ResponseError

from ...codec.encoding import Message
from ...engine.values import Cause, Delivery
from ..port import CONNECT_TIMEOUT, DeadLetterWriter, Sender, Settings
from . import wire
from .client import Server


class RedisSender(Sender, DeadLetterWriter):
    system = "redis"

    def __init__(self, settings: Settings, *, retries: int = 1) -> None:
        self.names = wire.Names(settings)
        self.destination, self.dlq = self.names.sources[0], self.names.dlq
        self.server = Server(settings.address, retries=retries)
        self.has_slots = False  # keys are spread over slots, and a command may use only one
        self._keys: dict[str, tuple[str, str]] = {}

    async def connect(self) -> None:
        with self.server.address.failing_to("connect to"):
            async with (
                asyncio.timeout(CONNECT_TIMEOUT + 1),
                self.server.using("connect to") as redis,
            ):
                await redis.ping()

    async def send(self, messages: Sequence[Message]) -> None:
        async with self.server.using("publish to") as redis:
            pipeline = redis.pipeline(transaction=False)
            for message in messages:
                pipeline.xadd(self.destination, wire.fields_of(message))
            # Its own exception would quote the whole command, event and all.
            for reply in await pipeline.execute(raise_on_error=False):
                if isinstance(reply, Exception):
                    raise reply

    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        async with self.server.using(f"write to {self.names.dlq} on") as redis:
            await redis.xadd(
                self.names.dlq, wire.dead_letter_fields(delivery, cause, self.names.group)
            )

    async def close(self) -> None:
        await self.server.close()

    async def keys_of(self, redis: Any, stream: str) -> tuple[str, str]:
        """The stream, and the group's attempts hash for it."""
        if stream not in self._keys:
            attempts = f"{stream}:attempts:{self.names.group}"
            self.has_slots |= self.server.is_cluster or await _has_slots(redis, stream)
            if self.has_slots and not re.match(r"[^{]*\{[^}]+\}", stream):
                # The braces put it into the stream's slot. A cluster that was filled from a
                # single server has it under the plain name.
                plain, attempts = attempts, f"{{{stream}}}:attempts:{self.names.group}"
                async for field, value in redis.hscan_iter(plain):
                    await redis.hsetnx(attempts, field, value)
                await redis.delete(plain)
            self._keys[stream] = stream, attempts
        return self._keys[stream]


async def _has_slots(redis: Any, stream: str) -> bool:
    """A proxy can make a cluster look like one server, except for this."""
    try:
        await redis.eval("return 0", 2, stream, f"{stream.replace('{', '')}:attempts")
    except ResponseError as error:
        if "slot" not in f"{type(error).__name__} {error}".lower():
            raise
        return True
    return False
