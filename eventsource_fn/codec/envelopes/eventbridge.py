"""Amazon EventBridge."""

from __future__ import annotations

from msgspec.structs import replace

from ..content import (
    Content,
    Fields,
    decode,
    decode_fields,
    payload_of,
    text_of,
    texts_of,
    value_of,
    with_trace,
)


def contents(outer: Content, fields: Fields) -> list[Content]:
    body = payload_of(fields, "detail") or b"{}"
    detail = decode_fields(body)
    attributes = texts_of(fields, ("source", "detail-type", "account", "region"))
    inner = replace(
        outer,
        body=body,
        # EventBridge has no headers, so a trace travels in the detail.
        headers=with_trace(outer.headers, detail) | attributes,
        types=outer.types_with(attributes.get("detail-type")),
        id=text_of(fields, "id") or outer.id,
        time=text_of(fields, "time") or outer.time,
        id_scope="",
        resource=str((value_of(fields, "resources") or [""])[0]),
    )
    if attributes.get("source") == "aws.s3" and "object" in detail:
        from .s3 import from_eventbridge

        return [replace(inner, event=from_eventbridge(decode(outer.body)))]
    return [inner]
