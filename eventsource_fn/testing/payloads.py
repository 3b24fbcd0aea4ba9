"""The payloads and the context that Lambda passes to a function."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote_plus

from ..runtimes.aws.payloads import (
    LambdaContext,
    Payload,
    base64_of,
    dynamodb_record,
    eventbridge_payload,
    kinesis_record,
    now,
    sns_payload,
    sqs_record,
)
from .bodies import Body, message_of


def lambda_context(timeout: float = 30) -> LambdaContext:
    """Its clock starts now."""
    return LambdaContext(timeout)


def sqs_event(*bodies: Body, queue: str = "queue", attempt: int = 1) -> Payload:
    """Ids are `message-1` and so on. On a `.fifo` queue, `ordering_key` is the group."""
    records = []
    for number, message in enumerate(map(message_of, bodies), 1):
        group = (message.key or "default") if queue.endswith(".fifo") else None
        records.append(
            sqs_record(message.body.decode(), f"message-{number}", queue, attempt, group)
        )
    return {"Records": records}


def sns_event(body: Body, *, topic: str = "topic") -> Payload:
    return sns_payload(message_of(body), topic)


def eventbridge_event(
    body: Body, *, detail_type: str | None = None, source: str = "test"
) -> Payload:
    return eventbridge_payload(message_of(body), detail_type, source)


def kinesis_event(*bodies: Body, stream: str = "stream") -> Payload:
    """Sequence numbers are "1" and so on; `ordering_key` is the partition key."""
    numbered = enumerate(map(message_of, bodies), 1)
    return {"Records": [kinesis_record(message, stream, number) for number, message in numbered]}


def kafka_event(*bodies: Body, topic: str = "events.stream") -> Payload:
    """Partition 0, from offset 0; `ordering_key` is the key."""
    records = [
        {
            "topic": topic,
            "partition": 0,
            "offset": offset,
            "key": message.key and base64_of(message.key.encode()),
            "value": base64_of(message.body),
            "headers": [{name: _signed(value)} for name, value in message.headers.items()],
        }
        for offset, message in enumerate(map(message_of, bodies))
    ]
    return {"eventSource": "aws:kafka", "records": {f"{topic}-0": records}}


def rabbitmq_event(*bodies: Body, queue: str = "queue") -> Payload:
    messages = [
        {
            "basicProperties": {
                "messageId": message.headers["event_id"],
                "headers": {k: {"bytes": _signed(v)} for k, v in message.headers.items()},
            },
            "redelivered": False,
            "data": base64_of(message.body),
        }
        for message in map(message_of, bodies)
    ]
    return {"eventSource": "aws:rmq", "rmqMessagesByQueue": {f"{queue}::/": messages}}


def s3_event(*keys: str, bucket: str = "bucket", action: str = "ObjectCreated:Put") -> Payload:
    records = [
        {
            "eventSource": "aws:s3",
            "eventTime": now(),
            "eventName": action,
            "s3": {
                "bucket": {"name": bucket},
                "object": {
                    "key": quote_plus(key, "/"),
                    "size": 1,
                    "sequencer": f"{time.time_ns():X}",
                },
            },
        }
        for key in keys
    ]
    return {"Records": records}


def dynamodb_event(
    *items: Mapping[str, Any], key: str = "id", table: str = "table", action: str = "INSERT"
) -> Payload:
    """One change per item, each a dict of plain values. Sequence numbers are "1" and so on."""
    numbered = enumerate(items, 1)
    return {"Records": [dynamodb_record(item, key, table, action, n) for n, item in numbered]}


def _signed(text: str) -> list[int]:
    return memoryview(text.encode()).cast("b").tolist()
