"""Turn events, or lines of an events file, into messages."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import UNSET

from ..app.errors import DeserializationError
from ..app.events import DomainEvent, Event, RawEvent, refuse_unclear_bytes
from ..app.models import Carried, attribute_of, carried, own_object, per_class
from ..app.text import clip
from .limits import check_limits
from .pydantic_fields import decode_field, to_json

NO_HEADERS: Mapping[str, str] = MappingProxyType({})
KEY_HEADER = "ordering_key"  # on brokers whose messages have no key of their own
PARTITION_KEY = "partition_key"  # the key of a message that has one of its own
TRACE_HEADERS = ("traceparent", "tracestate", "baggage")

# eventsource-py reads these from the transport, not from the body.
DOMAIN_HEADERS = (
    "aggregate_id",
    "aggregate_type",
    "aggregate_version",
    "correlation_id",
    "tenant_id",
    "causation_id",
    "actor_id",
)
_HEADER_BYTES = 255  # AMQP's limit for a message id


class Message(msgspec.Struct, frozen=True):
    """An encoded event on its way to a broker."""

    body: bytes
    headers: Mapping[str, str] = NO_HEADERS
    key: str | None = None

    def headers_with_key(self) -> Mapping[str, str]:
        key = self.key
        is_needed = key and key != self.headers.get("aggregate_id") and len(key) <= _HEADER_BYTES
        return (
            {**self.headers, KEY_HEADER: clip(key, 4 * _HEADER_BYTES)}
            if key and is_needed
            else self.headers
        )


class Outgoing(msgspec.Struct, frozen=True):
    """An event that is to be published, and its message."""

    event: Event
    message: Message


def outgoing(event: Event) -> Outgoing:
    return Outgoing(event, encode(event))


def encode(given: object) -> Message:
    """Raises `ValueError` for an event that no consumer could decode."""
    event = carried(given)
    refuse_unclear_bytes(type(event))
    try:
        body, event = _write(event)
    except (TypeError, NameError, ValueError, RecursionError, DeserializationError) as error:
        raise ValueError(f"cannot publish this {event.event_type}: {error}") from None
    headers = {
        "event_id": clip(str(event.event_id), _HEADER_BYTES),
        "event_type": clip(event.event_type, _HEADER_BYTES),
        "occurred_at": event.occurred_at.isoformat(),
    }
    if isinstance(event, (DomainEvent, Carried)):
        own = own_object(event)
        if attribute_of(own, "aggregate_id", UNSET) is not UNSET:
            headers |= _headers({name: attribute_of(own, name) for name in DOMAIN_HEADERS})
    key = event.ordering_key
    return Message(body, headers, None if key is None else str(key))


def _write(event: Event) -> tuple[bytes, Event]:
    """The body, and the event whose fields the headers repeat."""
    if isinstance(event, Carried):
        body = _model_writer(type(event.model))(event)
    else:
        body = to_json(_flatten(event) if isinstance(event, RawEvent) else event)
    check_limits(body)
    if isinstance(event, (RawEvent, Carried)):
        return body, event
    return body, _struct_reader(type(event))(body)  # Constructing a struct checks no types.


@per_class
def _model_writer(cls: Any) -> Callable[[Carried], bytes]:
    from .models import adapter_of  # Only apps with classes of their own pay for importing it.

    return adapter_of(cls).write


@per_class
def _struct_reader(cls: Any) -> Callable[[bytes], Event]:
    return msgspec.json.Decoder(cls, strict=False, dec_hook=decode_field).decode


def wrap(body: bytes, key_field: str = "aggregate_id") -> Message:
    """A message for a body as it stands, valid event or not."""
    fields: dict[str, Any] = {}
    with suppress(ValueError, RecursionError):
        fields = msgspec.json.decode(body, type=dict[str, Any])
    named = {
        # A random id if it has none: two equal lines must not look like one that came twice.
        "event_id": fields.get("event_id") or fields.get("eventId") or uuid.uuid4(),
        "event_type": fields.get("event_type") or fields.get("eventType"),
        **{name: fields.get(name) for name in ("occurred_at", *DOMAIN_HEADERS)},
    }
    key = fields.get(key_field)
    return Message(body, _headers(named), None if key is None else str(key))


def _headers(fields: Mapping[str, object]) -> dict[str, str]:
    return {
        name: clip(str(value), _HEADER_BYTES)
        for name, value in fields.items()
        if isinstance(value, str | int | uuid.UUID)
    }


def _flatten(event: RawEvent) -> dict[str, Any]:
    data = event.data if isinstance(event.data, Mapping) else {"data": event.data}
    envelope = {"event_type": event.event_type, "event_id": event.event_id}
    return {**envelope, "occurred_at": event.occurred_at, **data, **envelope}
