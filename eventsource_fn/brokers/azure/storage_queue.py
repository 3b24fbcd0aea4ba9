"""Send to a Storage Queue, and to its poison queue."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from azure.core.exceptions import ResourceExistsError, ResourceNotFoundError
from azure.storage.queue.aio import QueueClient

from ...app.errors import BrokerError
from ...codec.encoding import Message
from ...delivery.letters import Cause
from ...delivery.values import Delivery
from ..keyed import send_by_key
from ..port import CONNECT_TIMEOUT, SEND_TIMEOUT, DeadLetterWriter, Sender, Settings
from . import wire
from .accounts import Account

_OPTIONS = {
    "api_version": "2025-05-05",  # Azurite refuses the client's newest, and we need nothing of it.
    "connection_timeout": CONNECT_TIMEOUT,
    "read_timeout": SEND_TIMEOUT,
    "retry_total": 2,
    "initial_backoff": 0,  # The library's own first wait is 15 s.
    "increment_base": 1,
    "random_jitter_range": 0.5,
}


class StorageQueueSender(Sender, DeadLetterWriter):
    system = "azure_queue_storage"

    def __init__(self, settings: Settings) -> None:
        settings.address.allow_only()
        self.address, self._group = settings.address, settings.group
        self._account = Account(self.address, "queue")
        self.destination = settings.sources[0] if settings.sources else self.address.path
        self.dlq = self.poison = settings.dlq or f"{self.address.path}-poison"
        self._queues: dict[str, Any] = {}

    async def connect(self) -> None:
        with self.address.failing_to("reach"):
            self.queue(self.destination)  # The role of a sender allows no request but sending.

    async def send(self, messages: Sequence[Message]) -> None:
        async def send(group: list[Message]) -> None:
            for message in group:
                await self.put(self.destination, wire.text_of(message.body))

        await send_by_key(messages, lambda it: it.key or id(it), send)

    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        await self.put(self.poison, wire.dead_letter_text(delivery, cause, self._group))

    async def put(self, name: str, text: str) -> None:
        """It never expires, as it would after seven days. A missing queue is made."""
        if len(text.encode()) > wire.MOST_BYTES:
            raise BrokerError(f"cannot send to {self.address}: it takes 48 KiB at most")
        with self.address.failing_to(f"send to the queue {name} of"):
            try:
                await self.queue(name).send_message(text, time_to_live=-1)
            except ResourceNotFoundError:
                with suppress(ResourceExistsError):
                    await self.queue(name).create_queue()
                await self.queue(name).send_message(text, time_to_live=-1)

    def queue(self, name: str) -> Any:
        if name not in self._queues:
            self._queues[name] = self._account.client(QueueClient, name, **_OPTIONS)
        return self._queues[name]

    async def close(self) -> None:
        while self._queues:
            await self._queues.popitem()[1].close()
        await self._account.close()
