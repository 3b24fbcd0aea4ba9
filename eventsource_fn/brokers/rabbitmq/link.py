"""A connection and a channel, opened again whenever they have closed."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aio_pika
from aio_pika.abc import AbstractConnection

from ..address import TLS_OPTIONS, Address
from ..port import CONNECT_TIMEOUT, SEND_TIMEOUT
from .properties import tolerate_odd_properties
from .wire import AmqpMessage

tolerate_odd_properties()


class Link:
    """Not aio-pika's robust connection, which can stay up after its consumer is gone.

    It hands out the aiormq channel beneath aio-pika's, where messages keep the very
    properties that they were sent with.
    """

    def __init__(self, address: Address) -> None:
        address.allow_only(*TLS_OPTIONS, "heartbeat", "name", "auth", "dlq_is_unlimited")
        self._address = address
        # A connection counts as lost after three silent heartbeats, which makes 48 s.
        self._url = address.client_url("dlq_is_unlimited", heartbeat="15")
        self._tls = address.tls("amqps")
        self._connection: AbstractConnection | None = None
        self._wrapper: Any = None  # aio-pika closes a channel whose wrapper is collected.
        self._channel: Any = None
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def using(self, action: str) -> AsyncIterator[Any]:
        channel = await self._open()
        with self._address.failing_to(action):
            try:
                async with asyncio.timeout(SEND_TIMEOUT):
                    yield channel
            except TimeoutError:
                if (
                    channel is self._channel
                ):  # It may be silent for good, so the next use reconnects.
                    self._channel = None
                raise
            except asyncio.CancelledError:
                # aiormq cancels what was waiting on a channel that closes.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                raise ConnectionError("the channel was closed") from None

    @asynccontextmanager
    async def aside(self, action: str) -> AsyncIterator[Any]:
        """A channel for one step that the broker may refuse, since a refusal closes the channel."""
        async with self.using(action) as shared:
            channel = await shared.connection.channel()
            try:
                yield channel
            finally:
                if not channel.is_closed:
                    await asyncio.wait_for(channel.close(), CONNECT_TIMEOUT)

    async def close(self) -> None:
        connection, wrapper = self._connection, self._wrapper
        self._connection = self._channel = self._wrapper = None
        # The channel first: its closing handshake is the proof that our acks have arrived.
        for each in filter(None, (wrapper, connection)):
            with suppress(Exception):
                await asyncio.wait_for(each.close(), CONNECT_TIMEOUT)

    async def _open(self) -> Any:
        async with self._lock:
            if self._channel is None or self._channel.is_closed:
                await self.close()
                with self._address.failing_to("connect to"):
                    async with asyncio.timeout(CONNECT_TIMEOUT):
                        self._connection = await aio_pika.connect(self._url, ssl_context=self._tls)
                        self._wrapper = await self._connection.channel(on_return_raises=True)
                        self._channel = await self._wrapper.get_underlay_channel()
            return self._channel


def parcel_from(message: Any) -> AmqpMessage:
    properties, frame = message.header.properties, message.delivery
    headers = properties.headers or {}
    return AmqpMessage(
        message.body,
        frame.routing_key,
        headers,
        properties,
        message.channel,
        frame.delivery_tag,
        frame.redelivered,
    )
