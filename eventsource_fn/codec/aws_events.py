"""Typed events for the AWS services whose records have no body of the user's own."""

from __future__ import annotations

from typing import Any

from ..app.events import Event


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
