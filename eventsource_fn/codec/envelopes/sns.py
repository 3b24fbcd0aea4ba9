"""Amazon SNS: a notification, or Lambda's record around one."""

from __future__ import annotations

from msgspec.structs import replace

from ..content import Content, Fields, decode_fields, text_of, texts_of, value_of
from .cloudevents import with_headers


def contents(outer: Content, fields: Fields) -> list[Content] | None:
    if "TopicArn" not in fields:
        if text_of(fields, "EventSource") != "aws:sns":
            return None
        fields = decode_fields(fields["Sns"])
    attributes = value_of(fields, "MessageAttributes") or {}
    inner = replace(
        outer,
        body=value_of(fields, "Message").encode(),
        headers={**outer.headers, **texts_of(fields, ("Subject", "TopicArn"))},
        id=text_of(fields, "MessageId") or outer.id,
        time=text_of(fields, "Timestamp") or outer.time,
    )
    return [with_headers(inner, {name: str(each["Value"]) for name, each in attributes.items()})]
