"""Publish to an SNS topic or an EventBridge bus."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence

from ...app.errors import BrokerError
from ...codec.encoding import TRACE_HEADERS, Message
from ..port import Sender, Settings
from . import wire
from .client import Client


class _Fanout(Sender):
    client: Client

    async def close(self) -> None:
        self.client.close()


class SnsSender(_Fanout):
    system = "aws.sns"

    def __init__(self, settings: Settings) -> None:
        self._address = settings.address
        self.client = Client("sns", settings.address)
        self.destination = settings.address.location
        self._arn = self.destination if self.destination.startswith("arn:") else None
        self._looking = asyncio.Lock()

    async def connect(self) -> None:
        async with self._looking:
            if not self._arn:
                with self._address.failing_to("find"):
                    caller = await self.client.caller()
                    region = (await self.client.meta()).region_name
                self._arn = f"arn:{caller[1]}:sns:{region}:{caller[4]}:{self.destination}"

    async def send(self, messages: Sequence[Message]) -> None:
        await self.connect()
        is_fifo = self.destination.endswith(".fifo")
        entries = [wire.entry_of(message, is_fifo) for message in messages]
        for entry in entries:
            entry["Message"] = entry.pop("MessageBody")
        with self._address.failing_to("publish to"):
            await self.client.send_all(
                "publish_batch",
                "PublishBatchRequestEntries",
                entries,
                is_fifo,
                TopicArn=str(self._arn),
            )


class EventBridgeSender(_Fanout):
    system = "aws_eventbridge"

    def __init__(self, settings: Settings) -> None:
        self._address = settings.address
        self.client = Client("events", settings.address, "source")
        self.destination = settings.address.location
        self._has_looked = False
        self._looking = asyncio.Lock()

    async def connect(self) -> None:
        # PutEvents answers 200 for a bus that does not exist, and drops the events.
        async with self._looking:
            if not self._has_looked:
                with self._address.failing_to("find"):
                    await self.client.probe("describe_event_bus", Name=self.destination)
                self._has_looked = True

    async def send(self, messages: Sequence[Message]) -> None:
        await self.connect()
        entries = [self._entry(message) for message in messages]
        with self._address.failing_to("publish to"):
            await self.client.send_all("put_events", "Entries", entries, ordered=False)

    def _entry(self, message: Message) -> wire.Entry:
        detail = message.body.decode().strip()
        if not detail.startswith("{"):
            raise BrokerError(f"{self._address} takes only JSON objects as events")
        # EventBridge has no headers, so the trace travels in the event.
        if trace := {k: v for k, v in message.headers.items() if k in TRACE_HEADERS}:
            detail = f"{detail[:-1]},{json.dumps(trace)[1:]}"
        return {
            "EventBusName": self.destination,
            "Source": self._address.options.get("source", "eventsource-fn"),
            "DetailType": message.headers.get("event_type", "Event"),
            "Detail": detail,
        }
