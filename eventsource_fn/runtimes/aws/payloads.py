"""Lambda's context and records, as the player and the test kit pass them to a function."""

from __future__ import annotations

import hashlib
import json
import time
import uuid
from base64 import b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from ...codec.encoding import Message

Payload = dict[str, Any]

REGION, ACCOUNT = "us-east-1", "123456789012"


class LambdaContext:
    function_name = "test"
    function_version = "$LATEST"
    memory_limit_in_mb = "128"

    def __init__(self, timeout: float) -> None:
        self.aws_request_id = str(uuid.uuid4())
        self.invoked_function_arn = arn_of("lambda", "function:test")
        self._deadline = time.monotonic() + timeout

    def get_remaining_time_in_millis(self) -> int:
        return max(int((self._deadline - time.monotonic()) * 1000), 0)


def sqs_record(
    body: str,
    message_id: str,
    queue: str,
    attempt: int,
    group: str | None,
    headers: Mapping[str, str] | None = None,
) -> Payload:
    now = str(int(time.time() * 1000))
    lists: Payload = {"stringListValues": [], "binaryListValues": []}
    return {
        "messageId": message_id,
        "receiptHandle": uuid.uuid4().hex,
        "body": body,
        "attributes": {
            "ApproximateReceiveCount": str(attempt),
            "SentTimestamp": now,
            "SenderId": ACCOUNT,
            "ApproximateFirstReceiveTimestamp": now,
            **({"MessageGroupId": group, "MessageDeduplicationId": message_id} if group else {}),
        },
        "messageAttributes": {
            name: {"stringValue": value, **lists, "dataType": "String"}
            for name, value in (headers or {}).items()
        },
        "md5OfBody": hashlib.md5(body.encode(), usedforsecurity=False).hexdigest(),
        "eventSource": "aws:sqs",
        "eventSourceARN": arn_of("sqs", queue),
        "awsRegion": REGION,
    }


def arn_of(service: str, resource: str) -> str:
    return f"arn:aws:{service}:{REGION}:{ACCOUNT}:{resource}"


def sns_payload(message: Message, topic: str) -> Payload:
    notification = {
        "Type": "Notification",
        "MessageId": str(uuid.uuid4()),
        "TopicArn": arn_of("sns", topic),
        "Message": message.body.decode(),
        "Timestamp": now(),
        "MessageAttributes": {},
    }
    return {"Records": [{"EventSource": "aws:sns", "EventVersion": "1.0", "Sns": notification}]}


def eventbridge_payload(message: Message, detail_type: str | None, source: str) -> Payload:
    return {
        "version": "0",
        "id": str(uuid.uuid4()),
        "detail-type": detail_type or message.headers.get("event_type", "Event"),
        "source": source,
        "account": ACCOUNT,
        "time": now(),
        "region": REGION,
        "resources": [],
        "detail": json.loads(message.body),
    }


def kinesis_record(message: Message, stream: str, number: int) -> Payload:
    return {
        "eventSource": "aws:kinesis",
        "eventID": f"shardId-000000000000:{number}",
        "eventSourceARN": arn_of("kinesis", f"stream/{stream}"),
        "kinesis": {
            "partitionKey": message.key or str(number),
            "sequenceNumber": str(number),
            "data": base64_of(message.body),
        },
    }


def dynamodb_record(
    item: Mapping[str, Any], key: str, table: str, action: str, number: int
) -> Payload:
    return {
        "eventSource": "aws:dynamodb",
        "eventID": uuid.uuid4().hex,
        "eventName": action,
        "eventSourceARN": arn_of("dynamodb", f"table/{table}/stream/{now()}"),
        "dynamodb": {
            "Keys": {key: _typed(item[key])},
            "OldImage" if action == "REMOVE" else "NewImage": _typed(item)["M"],
            "SequenceNumber": str(number),
        },
    }


def _typed(value: Any) -> Payload:
    match value:
        case None:
            return {"NULL": True}
        case bool():
            return {"BOOL": value}
        case int() | float() | Decimal():
            return {"N": str(value)}
        case bytes():
            return {"B": base64_of(value)}
        case Mapping():
            return {"M": {name: _typed(item) for name, item in value.items()}}
        case list():
            return {"L": [_typed(item) for item in value]}
        case set():
            members = [_typed(item).popitem() for item in sorted(value)]
            return {f"{members[0][0]}S": [text for _, text in members]}
    return {"S": str(value)}


def base64_of(data: bytes) -> str:
    return b64encode(data).decode()


def now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
