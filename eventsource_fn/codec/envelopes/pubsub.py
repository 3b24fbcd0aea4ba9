"""Google Pub/Sub, as a push subscription or Eventarc sends it."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ..content import Content, Fields, from_base64, value_of
from ..encoding import PARTITION_KEY
from .cloudevents import with_headers

_KEYS = {"message", "subscription", "deliveryAttempt"}


def contents(outer: Content, fields: Fields) -> list[Content] | None:
    message = value_of(fields, "message") if fields.keys() <= _KEYS else None
    marks = ("data", "attributes") if "subscription" in fields else ("messageId", "message_id")
    if not isinstance(message, dict) or message.keys().isdisjoint(marks):
        return None
    attributes = {name: str(value) for name, value in (message.get("attributes") or {}).items()}
    headers = headers_of(attributes, str(message.get("orderingKey") or ""))
    message_id = message.get("messageId") or message.get("message_id")
    if "dlq_replay_count" in headers:  # A replay is a new message, which names its event's id.
        message_id = headers.get("event_id", message_id)
    inner = replace(
        outer,
        body=from_base64(message.get("data") or "", "message.data") or b"{}",
        id=str(message_id) if message_id else outer.id,
        time=message.get("publishTime") or message.get("publish_time") or outer.time,
    )
    return [with_headers(inner, headers)]


def headers_of(attributes: Mapping[str, str], ordering_key: str) -> dict[str, str]:
    """The same whether the message was pushed or pulled."""
    headers = dict(attributes)
    if "googclient_traceparent" in headers:
        headers.setdefault("traceparent", headers["googclient_traceparent"])
    if ordering_key:
        headers.setdefault(PARTITION_KEY, ordering_key)
    return headers
