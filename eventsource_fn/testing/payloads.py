"""The payloads and the context that Lambda passes to a function."""

from __future__ import annotations

import json
import time
import uuid
from base64 import b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from urllib.parse import quote_plus

from ..deploy.payloads import ACCOUNT, REGION, LambdaContext, Payload, arn_of, sqs_record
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
    notification = {
        "Type": "Notification",
        "MessageId": str(uuid.uuid4()),
        "TopicArn": arn_of("sns", topic),
        "Message": message_of(body).body.decode(),
        "Timestamp": _now(),
        "MessageAttributes": {},
    }
    return {"Records": [{"EventSource": "aws:sns", "EventVersion": "1.0", "Sns": notification}]}


def eventbridge_event(
    body: Body, *, detail_type: str | None = None, source: str = "test"
) -> Payload:
    message = message_of(body)
    return {
        "version": "0",
        "id": str(uuid.uuid4()),
        "detail-type": detail_type or message.headers.get("event_type", "Event"),
        "source": source,
        "account": ACCOUNT,
        "time": _now(),
        "region": REGION,
        "resources": [],
        "detail": json.loads(message.body),
    }


def kinesis_event(*bodies: Body, stream: str = "stream") -> Payload:
    """Sequence numbers are "1" and so on; `ordering_key` is the partition key."""
    records = [
        {
            "eventSource": "aws:kinesis",
            "eventID": f"shardId-000000000000:{number}",
            "eventSourceARN": arn_of("kinesis", f"stream/{stream}"),
            "kinesis": {
                "partitionKey": message.key or str(number),
                "sequenceNumber": str(number),
                "data": _base64(message.body),
            },
        }
        for number, message in enumerate(map(message_of, bodies), 1)
    ]
    return {"Records": records}


def kafka_event(*bodies: Body, topic: str = "events.stream") -> Payload:
    """Partition 0, from offset 0; `ordering_key` is the key."""
    records = [
        {
            "topic": topic,
            "partition": 0,
            "offset": offset,
            "key": message.key and _base64(message.key.encode()),
            "value": _base64(message.body),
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
            "data": _base64(message.body),
        }
        for message in map(message_of, bodies)
    ]
    return {"eventSource": "aws:rmq", "rmqMessagesByQueue": {f"{queue}::/": messages}}


def s3_event(*keys: str, bucket: str = "bucket", action: str = "ObjectCreated:Put") -> Payload:
    records = [
        {
            "eventSource": "aws:s3",
            "eventTime": _now(),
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
    image = "OldImage" if action == "REMOVE" else "NewImage"
    records = [
        {
            "eventSource": "aws:dynamodb",
            "eventID": uuid.uuid4().hex,
            "eventName": action,
            "eventSourceARN": arn_of("dynamodb", f"table/{table}/stream/{_now()}"),
            "dynamodb": {
                "Keys": {key: _typed(item[key])},
                image: _typed(item)["M"],
                "SequenceNumber": str(number),
            },
        }
        for number, item in enumerate(items, 1)
    ]
    return {"Records": records}


def _typed(value: Any) -> Payload:
    match value:
        case None:
            return {"NULL": True}
        case bool():
            return {"BOOL": value}
        case int() | float() | Decimal():
            return {"N": str(value)}
        case bytes():
            return {"B": _base64(value)}
        case Mapping():
            return {"M": {name: _typed(item) for name, item in value.items()}}
        case list():
            return {"L": [_typed(item) for item in value]}
        case set():
            members = [_typed(item).popitem() for item in sorted(value)]
            return {f"{members[0][0]}S": [text for _, text in members]}
    return {"S": str(value)}


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _signed(text: str) -> list[int]:
    return memoryview(text.encode()).cast("b").tolist()


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
