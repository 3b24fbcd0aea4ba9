"""Publish to an SNS topic or an EventBridge bus."""

from __future__ import annotations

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

    async def connect(self) -> None:
        if not self._arn:
            # Asking who we are needs no permission, unlike listing topics.
            sts = Client("sts", self._address)
            with self._address.failing_to("find"):
                caller = (await sts.call("get_caller_identity"))["Arn"].split(":")
            self._arn = f"arn:{caller[1]}:sns:{sts.region}:{caller[4]}:{self.destination}"
            sts.close()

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
        self._exists = False

    async def connect(self) -> None:
        # PutEvents answers 200 for a bus that does not exist, and drops the events.
        if not self._exists:
            with self._address.failing_to("find"):
                await self.client.call("describe_event_bus", Name=self.destination)
            self._exists = True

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
