"""Look queues and exchanges up, and declare those that are missing."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from aiormq.exceptions import ChannelAccessRefused, ChannelNotFoundEntity, ChannelPreconditionFailed

from ...app.errors import BrokerError
from ..address import Address
from .link import Link

# A vhost's default may be quorum, and a quorum queue drops what has been returned to it 20 times.
CLASSIC = {"x-queue-type": "classic"}


class Queues:
    """What exists is taken as it is: it may have other arguments, or be off limits to configure.

    A refusal closes the channel, so each question is asked on one of its own.
    """

    def __init__(self, link: Link, address: Address) -> None:
        self._link = link
        self._address = address

    async def look_up(self, queue: str) -> Any:
        """Its `message_count` and `consumer_count`; None if it does not exist for this user."""
        async with self._link.aside(f"look up {queue} on") as channel:
            with suppress(ChannelNotFoundEntity, ChannelAccessRefused):
                return await channel.queue_declare(queue, passive=True)
        return None

    async def count(self, queue: str) -> int:
        """How many messages are ready in it."""
        if (found := await self.look_up(queue)) is None:
            raise BrokerError(f"the queue {queue} does not exist on {self._address}, for this user")
        return int(found.message_count)

    async def kind_of(self, queue: str) -> str:
        """`classic`, `quorum` or `stream`. AMQP cannot ask, but the refusal of this names it."""
        await self.count(queue)
        async with self._link.aside(f"look up {queue} on") as channel:
            try:
                await channel.basic_consume(
                    queue, never_called, arguments={"x-stream-offset": "next"}
                )
            except ChannelPreconditionFailed as error:
                named = re.search(r"of queue type rabbit_(\w+)_queue", str(error))
                return named[1] if named else "stream" if "prefetch" in str(error) else "classic"
        return "classic"

    async def has_arguments(self, queue: str, arguments: dict[str, Any]) -> bool:
        """Exactly these. False also if this user may not find out."""
        async with self._link.aside(f"look up {queue} on") as channel:
            with suppress(ChannelPreconditionFailed, ChannelAccessRefused):
                await channel.queue_declare(queue, durable=True, arguments=arguments)
                return True
        return False

    async def declare(self, queue: str, arguments: dict[str, Any]) -> None:
        if not await self.declare_if_allowed(queue, arguments):
            raise BrokerError(
                f"the queue {queue} does not exist on {self._address}, and this user may not "
                "declare it"
            )

    async def declare_if_allowed(self, queue: str, arguments: dict[str, Any]) -> bool:
        if await self.look_up(queue) is not None:
            return True
        async with self._link.aside(f"declare {queue} on") as channel:
            with suppress(ChannelAccessRefused):
                await channel.queue_declare(queue, durable=True, arguments=arguments)
                return True
        return False

    async def declare_bound(
        self, queue: str, arguments: dict[str, Any], exchange: str, kind: str, key: str
    ) -> None:
        was_there = await self.look_up(queue) is not None
        async with self._link.aside(f"declare {exchange} on") as channel:
            with suppress(ChannelAccessRefused):
                await channel.exchange_declare(exchange, exchange_type=kind, durable=True)
        await self.declare(queue, arguments)
        async with self._link.aside(f"bind {queue} on") as channel:
            try:
                await channel.queue_bind(queue, exchange, key)
            except ChannelAccessRefused:
                if not was_there:  # Otherwise whoever made the queue must have bound it.
                    raise

    async def delete_if_unused(self, queue: str) -> None:
        async with self._link.aside(f"delete {queue} on") as channel:
            with suppress(ChannelPreconditionFailed, ChannelAccessRefused, ChannelNotFoundEntity):
                await channel.queue_delete(queue, if_unused=True)


async def never_called(message: Any) -> None:
    """For a consumer that gets no messages."""
