"""MassTransit's JSON envelope."""

from __future__ import annotations

from msgspec.structs import replace

from ..content import Content, Fields, object_in, payload_of, text_of, texts_of, value_of

_URN = "urn:message:"
_ATTRIBUTES = ("correlationId", "conversationId", "initiatorId", "requestId", "sourceAddress")


def contents(outer: Content, fields: Fields) -> list[Content] | None:
    urns = value_of(fields, "messageType")
    if not (urns and isinstance(urns, list) and all(str(it).startswith(_URN) for it in urns)):
        return None
    own = object_in(fields, "headers")
    headers = {**outer.headers, **texts_of(fields, _ATTRIBUTES), **texts_of(own, own)}
    if "MT-Activity-Id" in headers:
        headers.setdefault("traceparent", headers["MT-Activity-Id"])
    inner = replace(
        outer,
        body=payload_of(fields, "message"),
        headers=headers,
        types=outer.types_with(*(name for urn in urns for name in _names(urn))),
        id=text_of(fields, "messageId") or outer.id,
        id_scope="",
        time=text_of(fields, "sentTime") or outer.time,
    )
    return [inner]


def _names(urn: str) -> tuple[str, ...]:
    """`urn:message:Shop:OrderPlaced` is also `OrderPlaced`. A generic `Fault[[...]]` is not."""
    return (urn,) if "[" in urn else (urn.rpartition(":")[2], urn)
