"""Publish events to a broker."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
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
    """`async with Publisher(url) as p: await p.publish(event)`, or in a script, blocking,
    `with Publisher(url) as p: p.publish(event)`.
    """

    def __init__(self, url: str, *, prefix: str | None = None) -> None:
        self._settings = brokers.settings_for(url, prefix)
        brokers.check_sender(self._settings)
        self._sender: Sender | None = None
        self._blocking = ExitStack()

    def __repr__(self) -> str:
        return f"Publisher({str(self._settings.address)!r})"

    async def publish(self, *events: Event) -> None:
        """Return once the broker has confirmed every event; raise `BrokerError` if it has not."""
        await publish_with(self._connection(), *events)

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

    def __enter__(self) -> BlockingPublisher:
        if asyncio._get_running_loop():
            raise RuntimeError("in async code, use `async with Publisher(url)`")
        with ExitStack() as stack:
            runner = stack.enter_context(asyncio.Runner(loop_factory=asyncio.new_event_loop))
            runner.run(self.__aenter__())
            stack.callback(lambda: runner.run(self.close()))
            self._blocking = stack.pop_all()
        return BlockingPublisher(self, runner)

    def __exit__(self, *_: object) -> None:
        self._blocking.close()

    def _connection(self) -> Sender:
        self._sender = self._sender or brokers.make_sender(self._settings)
        return self._sender


class BlockingPublisher:
    def __init__(self, publisher: Publisher, runner: asyncio.Runner) -> None:
        self._publisher = publisher
        self._runner = runner

    def publish(self, *events: Event) -> None:
        self._runner.run(self._publisher.publish(*events))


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
