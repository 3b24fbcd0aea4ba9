"""Lambda's context and SQS records, as the player and the test kit pass them to a function."""

from __future__ import annotations

import hashlib
import time
import uuid
from collections.abc import Mapping
from typing import Any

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
