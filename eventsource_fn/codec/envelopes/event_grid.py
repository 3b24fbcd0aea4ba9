"""Azure Event Grid's own schema: one event, or the list of them that a webhook gets."""

from __future__ import annotations

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from ...app.errors import DeserializationError
from ..content import Content, Fields, decode_fields, payload_of, text_of, texts_of, with_trace
from ..limits import check_depth

_ALWAYS = {"id", "eventType", "eventTime", "data"}
_ATTRIBUTES = ("subject", "topic", "dataVersion")


def contents(outer: Content, fields: Fields) -> list[Content] | None:
    if not fields:
        return _listed(outer)
    if fields.keys().isdisjoint(_ATTRIBUTES):
        return None
    inner = replace(
        outer,
        body=payload_of(fields, "data"),
        headers=with_trace(outer.headers, fields) | texts_of(fields, _ATTRIBUTES),
        types=outer.types_with(text_of(fields, "eventType")),
        id=text_of(fields, "id") or outer.id,
        id_scope=text_of(fields, "topic") or "",
        time=text_of(fields, "eventTime") or outer.time,
    )
    return [inner]


def _listed(outer: Content) -> list[Content] | None:
    try:
        check_depth(outer.body)
        events = msgspec.json.decode(outer.body, type=list[Raw])
        if not all(decode_fields(each).keys() >= _ALWAYS for each in events):
            return None
    except (ValueError, DeserializationError):
        return None
    return [outer.part(number, bytes(each)) for number, each in enumerate(events)]
