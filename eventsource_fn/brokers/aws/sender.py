"""Send to an SQS queue."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from botocore.exceptions import ClientError

from ...app.errors import BrokerError
from ...codec.encoding import Message
from ...delivery.letters import Cause
from ...delivery.values import Delivery
from ..port import DeadLetterWriter, Sender, Settings
from . import wire
from .client import Client, chunks

_SEND = "send_message_batch"
_TOO_LARGE = ("InvalidParameterValue", "MessageTooLong")


class SqsSender(Sender, DeadLetterWriter):
    system = "aws_sqs"

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.address = settings.address
        self.client = Client("sqs", settings.address)
        self.queues = settings.sources or (settings.address.location,)
        self.destination = self.queues[0]
        self._urls: dict[str, str] = {}
        self._looking = asyncio.Lock()

    async def connect(self) -> None:
        await self.url_of(self.destination)

    async def send(self, messages: Sequence[Message]) -> None:
        is_fifo = self.destination.endswith(".fifo")
        await self.send_entries([wire.entry_of(message, is_fifo) for message in messages])

    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        dlq = self.dlq_for(delivery)
        url = await self.url_of(dlq)
        is_fifo = dlq.endswith(".fifo")
        forms = list(wire.dead_letter_entries(delivery, cause, self.settings.group, is_fifo))
        *larger, smallest = forms
        with self.address.failing_to(f"write to the queue {dlq} of"):
            # If a shared request fails, sending it alone finds the form that fits, or the fault.
            with suppress(ClientError):
                if not await self.client.batch(_SEND, "Entries", forms[:1], QueueUrl=url):
                    return
            for entry in larger:
                try:
                    await self.client.call("send_message", QueueUrl=url, **entry)
                    return
                except ClientError as error:
                    if error.response["Error"]["Code"] not in _TOO_LARGE:
                        raise
            await self.client.call("send_message", QueueUrl=url, **smallest)

    async def close(self) -> None:
        self.client.close()

    def dlq_for(self, delivery: Delivery) -> str:
        """A function's dead-letter URL names the DLQ itself."""
        return self.destination

    async def send_entries(self, entries: Sequence[wire.Entry]) -> None:
        url, is_fifo = await self.url_of(self.destination), self.destination.endswith(".fifo")
        with self.address.failing_to("publish to"):
            await self.client.send_all(_SEND, "Entries", entries, is_fifo, QueueUrl=url)

    async def url_of(self, queue: str) -> str:
        """`queue` is a name or an ARN."""
        async with self._looking:
            if queue not in self._urls:
                with self.address.failing_to(f"find the queue {wire.name_of(queue)} of"):
                    self._urls[queue] = await self._find(queue)
        return self._urls[queue]

    async def _find(self, queue: str) -> str:
        *arn, name = queue.split(":")
        owner = {"QueueOwnerAWSAccountId": arn[-1]} if arn else {}
        if reply := await self.client.probe("get_queue_url", QueueName=name, **owner):
            return str(reply["QueueUrl"])
        account = arn[-1] if arn else (await self.client.caller())[4]
        return f"{(await self.client.meta()).endpoint_url}/{account}/{name}"

    async def attributes_of(self, queue: str) -> dict[str, Any]:
        url = await self.url_of(queue)
        with self.address.failing_to(f"read the attributes of {queue} of"):
            reply = await self.client.call(
                "get_queue_attributes", QueueUrl=url, AttributeNames=["All"]
            )
        attributes: dict[str, Any] = reply["Attributes"]
        return attributes | {"RedrivePolicy": json.loads(attributes.get("RedrivePolicy") or "{}")}

    async def receive(self, queue: str, count: int, hide_for: int, wait: int) -> list[wire.Entry]:
        url = await self.url_of(queue)
        with self.address.failing_to(f"receive from the queue {queue} of"):
            reply = await self.client.call(
                "receive_message",
                QueueUrl=url,
                MaxNumberOfMessages=min(count, 10),
                VisibilityTimeout=hide_for,
                WaitTimeSeconds=wait,
                MessageSystemAttributeNames=["All"],
                MessageAttributeNames=["All"],
            )
        return list(reply.get("Messages", ()))

    async def delete(self, queue: str, handles: Sequence[str]) -> None:
        await self._for_each("delete_message_batch", queue, handles, {})

    async def hide(self, queue: str, handles: Sequence[str], seconds: int) -> None:
        fields = {"VisibilityTimeout": seconds}
        await self._for_each("change_message_visibility_batch", queue, handles, fields)

    async def _for_each(
        self, operation: str, queue: str, handles: Sequence[str], fields: wire.Entry
    ) -> None:
        url = await self.url_of(queue)
        batches = [[{"ReceiptHandle": it, **fields} for it in chunk] for chunk in chunks(handles)]
        with self.address.failing_to("settle messages of"):
            # Several at once: in an outage, thousands may be in hand, and each has to be renewed.
            for some in chunks(batches):
                calls = (self.client.batch(operation, "Entries", it, QueueUrl=url) for it in some)
                for _, error in chain.from_iterable(await asyncio.gather(*calls)):
                    # SenderFault here means that the handle is stale, which no retry can mend.
                    if not error.get("SenderFault"):
                        raise BrokerError(f"{self.address} failed a request: {error.get('Code')}")
