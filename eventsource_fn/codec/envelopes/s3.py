"""A notification's record from Amazon S3, or from a store that imitates it, such as MinIO."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote_plus

import msgspec
from msgspec.structs import replace

from ...app.ids import derived_id
from ..aws_events import S3Event, S3ObjectCreated, S3ObjectRemoved
from ..content import Content, Fields, decode, text_of

_S3_CLASSES: dict[str, type[S3Event]] = {
    "ObjectCreated": S3ObjectCreated,
    "ObjectRemoved": S3ObjectRemoved,
    "LifecycleExpiration": S3ObjectRemoved,
    "Object Created": S3ObjectCreated,
    "Object Deleted": S3ObjectRemoved,
}


def contents(outer: Content, fields: Fields) -> list[Content] | None:
    if text_of(fields, "Event") == "s3:TestEvent":
        return [replace(outer, types=("s3:TestEvent",), holds_no_event=True)]
    if "s3" in fields and (text_of(fields, "eventSource") or "").endswith(":s3"):
        return [replace(outer, event=_from_record(decode(outer.body)))]
    return None


def _from_record(record: dict[str, Any]) -> S3Event:
    item = record["s3"]["object"]
    return _s3_event(
        record["eventTime"],
        action=record["eventName"].removeprefix("s3:"),
        bucket=record["s3"]["bucket"]["name"],
        key=unquote_plus(item["key"]),
        size=item.get("size"),
        etag=item.get("eTag"),
        version_id=item.get("versionId"),
        sequencer=item.get("sequencer"),
    )


def from_eventbridge(envelope: dict[str, Any]) -> S3Event:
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
