"""A change to a DynamoDB item, from the table's own stream or through Kinesis."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from ..aws_events import DynamoDBChange
from ..content import Content, Fields, decode, text_of
from ..times import first_time


def contents(outer: Content, fields: Fields) -> list[Content] | None:
    if text_of(fields, "eventSource") != "aws:dynamodb":
        return None
    record = decode(outer.body)
    change, arn = record["dynamodb"], record.get("eventSourceARN") or ""
    event = DynamoDBChange(
        event_id=str(record["eventID"]),
        occurred_at=first_time(change.get("ApproximateCreationDateTime"), outer.time),
        action=record["eventName"],
        table=record.get("tableName") or arn.partition(":table/")[2].partition("/")[0],
        keys=_item(change["Keys"]),
        new_image=_item(change["NewImage"]) if "NewImage" in change else None,
        old_image=_item(change["OldImage"]) if "OldImage" in change else None,
        sequence_number=change.get("SequenceNumber", ""),
    )
    return [replace(outer, event=event)]


def _item(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: _value(typed) for name, typed in attributes.items()}


def _value(typed: dict[str, Any]) -> Any:
    ((kind, value),) = typed.items()
    return _DYNAMODB_TYPES[kind](value)


def _number(text: str) -> int | Decimal:
    return int(text) if text.lstrip("-").isdigit() else Decimal(text)


# boto3 has such a table too, but importing it would double a cold start.
_DYNAMODB_TYPES: dict[str, Callable[[Any], Any]] = {
    "S": str,
    "N": _number,
    "B": b64decode,
    "BOOL": bool,
    "NULL": lambda _: None,
    "M": _item,
    "L": lambda values: [_value(value) for value in values],
    "SS": set,
    "NS": lambda values: {_number(value) for value in values},
    "BS": lambda values: {b64decode(value) for value in values},
}
