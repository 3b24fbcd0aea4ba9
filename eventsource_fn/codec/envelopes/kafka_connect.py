"""Kafka Connect's JSON converter with schemas enabled, as Debezium uses it."""

from __future__ import annotations

from msgspec.structs import replace

from ..content import Content, Fields, object_in, payload_of


def contents(outer: Content, fields: Fields) -> list[Content] | None:
    if len(fields) != 2:
        return None
    if bytes(fields["schema"]) != b"null" and "type" not in object_in(fields, "schema"):
        return None
    if body := payload_of(fields, "payload"):
        return [replace(outer, body=body)]
    return None if outer.types else [replace(outer, types=("(tombstone)",), holds_no_event=True)]
