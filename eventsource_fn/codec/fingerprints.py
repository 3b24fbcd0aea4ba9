"""Tell a repeat of an event from another event that has the same id.

A fingerprint is two digests, and events are the same if either is. One is of the declared fields,
which ignores how they were written. The other is of the body, which still matches after the class
has changed, or where a default is random. Dedupe records hold both: see docs/formats.md.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Set
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec

from ..app.events import Event, RawEvent, envelope_keys
from ..app.models import fields_of, is_model_class, own_object
from .content import decode_fields

_ENVELOPE = {"event_id", "event_type", "occurred_at"}
_CAMEL_ENVELOPE = {"eventType", "occurredAt"}
# Those of a `DomainEvent` that sending it again may change.
_DOMAIN_ENVELOPE = _ENVELOPE | {"correlation_id", "causation_id", "metadata", "actor_id"}
_PLAIN = (str, int, bool, type(None))


def fingerprint_of(event: Event, body: bytes) -> str:
    own = own_object(event)
    declared = event.data if isinstance(event, RawEvent) else _fields(own)
    is_domain_event = hasattr(own, "aggregate_id") and hasattr(own, "causation_id")
    if isinstance(event, RawEvent) and isinstance(declared, dict):
        is_domain_event = "aggregate_id" in declared
        declared = {key: it for key, it in declared.items() if key not in _CAMEL_ENVELOPE}
    left_out = _DOMAIN_ENVELOPE if is_domain_event else _ENVELOPE
    if isinstance(declared, dict):
        declared = {name: value for name, value in declared.items() if name not in left_out}
    digests = [_digest(event.event_type, _plain(declared))]
    if body and not isinstance(event, RawEvent):
        fields = decode_fields(body)
        # An `Event` may have the envelope's usual keys as data, and its envelope under others.
        envelope = envelope_keys(type(own)) if isinstance(own, Event) else _ENVELOPE
        keys = sorted(fields.keys() - envelope)
        digests.append(_digest(event.event_type, {key: fields[key] for key in keys}))
    return " ".join(digests)


def _digest(event_type: str, data: object) -> str:
    return hashlib.sha256(msgspec.json.encode((event_type, data))).hexdigest()[:24]


def _fields(value: Any) -> dict[str, Any]:
    names = value.__struct_fields__ if isinstance(value, msgspec.Struct) else fields_of(type(value))
    return {name: getattr(value, name, None) for name in names}


def _plain(value: Any) -> Any:
    """JSON that is the same for equal values."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return sorted(([str(key), _plain(item)] for key, item in value.items()), key=_first)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Set):
        return sorted(map(_plain, value), key=msgspec.json.encode)
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, Decimal | float):
        digits, mark, exponent = str(value).upper().partition("E")
        return (digits.rstrip("0").rstrip(".") if "." in digits else digits) + mark + exponent
    if isinstance(value, datetime) and value.tzinfo:
        return str(value - datetime.fromtimestamp(0, UTC))
    if isinstance(value, msgspec.Struct) or is_model_class(type(value)):
        return [type(value).__name__, _plain(_fields(value))]
    if isinstance(value, msgspec.Raw | bytes | bytearray):
        return bytes(value)
    # pydantic's secrets all print as the same stars.
    return _plain(value.get_secret_value()) if hasattr(value, "get_secret_value") else str(value)


def _first(pair: list[Any]) -> Any:
    return pair[0]
