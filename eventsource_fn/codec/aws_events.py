"""Typed events for the AWS services whose records have no body of the user's own."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec

from ..app.events import Event
from ..app.ids import derived_id


class S3Event(Event):
    """Something happened to an S3 object. `action` is S3's name, such as `ObjectCreated:Put`."""

    action: str
    bucket: str
    key: str
    size: int | None = None
    etag: str | None = None
    version_id: str | None = None
    sequencer: str | None = None

    @property
    def ordering_key(self) -> str | None:
        return f"s3://{self.bucket}/{self.key}"


class S3ObjectCreated(S3Event):
    """An object was put, posted, copied or uploaded in parts."""


class S3ObjectRemoved(S3Event):
    """An object was deleted, by a request or by a lifecycle rule."""


class DynamoDBChange(Event):
    """One change to an item. `action` is `INSERT`, `MODIFY` or `REMOVE`."""

    action: str
    table: str
    keys: dict[str, Any]
    new_image: dict[str, Any] | None = None
    old_image: dict[str, Any] | None = None
    sequence_number: str


_S3_CLASSES: dict[str, type[S3Event]] = {
    "ObjectCreated": S3ObjectCreated,
    "ObjectRemoved": S3ObjectRemoved,
    "LifecycleExpiration": S3ObjectRemoved,
    "Object Created": S3ObjectCreated,
    "Object Deleted": S3ObjectRemoved,
}


def from_s3_record(record: dict[str, Any]) -> S3Event:
    from urllib.parse import unquote_plus  # Slow to import, and most functions never need it.

    item = record["s3"]["object"]
    return _s3_event(
        record["eventTime"],
        action=record["eventName"],
        bucket=record["s3"]["bucket"]["name"],
        key=unquote_plus(item["key"]),
        size=item.get("size"),
        etag=item.get("eTag"),
        version_id=item.get("versionId"),
        sequencer=item.get("sequencer"),
    )


def from_s3_eventbridge(envelope: dict[str, Any]) -> S3Event:
    item = envelope["detail"]["object"]
    return _s3_event(
        envelope["time"],
        action=envelope["detail-type"],
        bucket=envelope["detail"]["bucket"]["name"],
        key=item["key"],  # Unlike a notification's, this key is not form-encoded.
        size=item.get("size"),
        etag=item.get("etag"),
        version_id=item.get("version-id"),
        sequencer=item.get("sequencer"),
    )


def _s3_event(time: str, **fields: Any) -> S3Event:
    cls = _S3_CLASSES.get(fields["action"].partition(":")[0], S3Event)
    # S3 sends no id, and only creations and deletions have a sequencer.
    identity = [fields[name] or "" for name in ("action", "bucket", "key", "version_id")]
    event_id = derived_id(*identity, fields["sequencer"] or time)
    return msgspec.convert({"event_id": event_id, "occurred_at": time, **fields}, cls)


def from_dynamodb_record(record: dict[str, Any]) -> DynamoDBChange:
    change = record["dynamodb"]
    seconds = change.get("ApproximateCreationDateTime")
    return DynamoDBChange(
        event_id=str(record["eventID"]),
        occurred_at=datetime.fromtimestamp(seconds, UTC) if seconds else datetime.now(UTC),
        action=record["eventName"],
        table=record.get("eventSourceARN", "").partition(":table/")[2].partition("/")[0],
        keys=_item(change["Keys"]),
        new_image=_item(change["NewImage"]) if "NewImage" in change else None,
        old_image=_item(change["OldImage"]) if "OldImage" in change else None,
        sequence_number=change["SequenceNumber"],
    )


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
