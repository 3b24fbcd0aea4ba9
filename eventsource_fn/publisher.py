"""Publish events to a broker."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Self

from . import brokers
from .brokers.port import Sender
from .core import telemetry
from .core.encoding import encode
from .core.events import Event
from .core.messages import Message

_BATCH = 500


class Publisher:
    """`async with Publisher(url) as p: await p.publish(event)`, or in a script
    `with Publisher(url) as p: p.publish_blocking(event)`.
    """

    def __init__(self, url: str, *, prefix: str | None = None) -> None:
        self._settings = brokers.settings_for(url, prefix)
        brokers.check_sender(self._settings)
        self._sender: Sender | None = None
        self._blocking: asyncio.Runner | None = None

    def __repr__(self) -> str:
        return f"Publisher({str(self._settings.address)!r})"

    async def publish(self, *events: Event) -> None:
        """Return once the broker has confirmed every event; raise `BrokerError` if it has not."""
        if self._blocking and self._blocking.get_loop() is not asyncio.get_running_loop():
            raise RuntimeError("use `async with Publisher(url)` in async code")
        await publish_with(self._connection(), *events)

    def publish_blocking(self, *events: Event) -> None:
        """`publish` for code with no event loop. Outside `with`, it connects for this call."""
        if self._blocking:
            return self._blocking.run(self.publish(*events))
        with self:
            return self.publish_blocking(*events)

    async def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender:
            await sender.close()

    async def __aenter__(self) -> Self:
        try:
            await self._connection().connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        try:
            runner.run(self.__aenter__())
        except BaseException:
            runner.close()
            raise
        self._blocking = runner
        return self

    def __exit__(self, *_: object) -> None:
        runner, self._blocking = self._blocking, None
        if runner:
            with runner:
                runner.run(self.close())

    def _connection(self) -> Sender:
        self._sender = self._sender or brokers.make_sender(self._settings)
        return self._sender


async def publish_with(sender: Sender, *events: Event) -> None:
    messages = [encode(event) for event in events]  # All of them, before any is sent.
    if events:
        with telemetry.publishing(sender.system, sender.destination, list(events)) as trace:
            if trace:
                messages = [Message(m.body, {**m.headers, **trace}, m.key) for m in messages]
            for batch in batches(messages):
                await sender.send(batch)


def batches(messages: Iterable[Message]) -> Iterator[list[Message]]:
    source = iter(messages)
    while batch := list(islice(source, _BATCH)):
        yield batch
