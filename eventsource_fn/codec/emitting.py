"""Collect what a handler emits, with ids that are the same on every attempt."""

from __future__ import annotations

from typing import Any
from uuid import UUID

import msgspec
from msgspec.structs import replace

from ..app.events import DomainEvent, Event
from ..app.ids import as_uuid, derived_id, is_default
from ..app.models import Carried, attribute_of, carried, fields_of, own_object
from .encoding import Outgoing, encode, outgoing
from .pydantic_fields import encode_field, to_json

_LINEAGE = {"aggregate_id", "correlation_id", "causation_id", "tenant_id"}

_encode_in_order = msgspec.json.Encoder(order="deterministic", enc_hook=encode_field).encode


class Outbox:
    """`identity` is the app's name, the handler's name, and the scope of the cause's id."""

    __slots__ = ("_identity", "_is_open", "_outgoing", "_repeats", "cause")

    def __init__(self, cause: Event, identity: tuple[str, ...]) -> None:
        self.cause = cause
        self._identity = identity
        self._outgoing: list[Outgoing] = []
        self._repeats: dict[str, int] = {}
        self._is_open = True

    @property
    def events(self) -> list[Event]:
        return [each.event for each in self._outgoing]

    @property
    def idempotency_key(self) -> str:
        return derived_id(*self._identity, str(self.cause.event_id))

    def add(self, given: object) -> Event:
        """It is encoded at once, so that a bad event is reported at the line that emitted it."""
        if not self._is_open:
            raise RuntimeError("ctx.emit was called after its handler had finished")
        event = carried(given)
        try:
            event = self._completed(event)
        except Exception:
            encode(event)  # If the event is at fault, this says how.
            raise
        self._outgoing.append(outgoing(event))
        return event

    def close(self) -> list[Outgoing]:
        self._is_open = False
        return self._outgoing

    def _completed(self, event: Event) -> Event:
        if isinstance(event, Carried):  # The handler may go on changing its object.
            event = replace(event, model=event.copy_of_model())
        if not _has_lineage(event):
            return self._with_stable_id(event)
        parent = own_object(self.cause) if _has_lineage(self.cause) else None
        if _is_default(event, "correlation_id"):
            own = UUID(derived_id(self.cause.event_id))
            event = _with(event, correlation_id=parent.correlation_id if parent else own)
        event = self._with_stable_id(event)
        # After the id, which stored dedupe records may hold, and which never depended on these.
        if own_object(event).causation_id is None:
            event = _with(event, causation_id=as_uuid(self.cause.event_id))
        if parent and own_object(event).tenant_id is None:
            event = _with(event, tenant_id=parent.tenant_id)
        return event

    def _with_stable_id(self, event: Event) -> Event:
        if not _is_default(event, "event_id") or event.event_id == self.cause.event_id:
            return event
        content = derived_id(_timeless(event))
        # Two equal events from one run are two events.
        self._repeats[content] = repeat = self._repeats.get(content, 0) + 1
        event_id = derived_id(self.idempotency_key, content, str(repeat))
        if isinstance(event, Carried) and (own := attribute_of(event.model, "event_id")):
            if str(as_uuid(str(own))) != str(own):
                return event  # It has a form of its own, which a derived id would break.
            event_id = str(UUID(event_id, version=4))  # The field may demand that version.
            event = _with(event, event_id=type(own)(event_id))
        return replace(event, event_id=event_id)


def _has_lineage(event: Event) -> bool:
    """Ours and eventsource-py's `DomainEvent`."""
    if not isinstance(event, Carried):
        return isinstance(event, DomainEvent)
    model = event.model
    has_fields = fields_of(type(model)).keys() >= _LINEAGE and hasattr(model, "model_copy")
    return has_fields and isinstance(model.correlation_id, UUID)


def _is_default(event: Event, name: str) -> bool:
    """Whether it was made up at random, rather than chosen."""
    if isinstance(event, Carried) and (own := attribute_of(event.model, name)) not in (None, ""):
        # Only pydantic tells.
        return isinstance(own, str | UUID) and name not in getattr(
            event.model, "model_fields_set", [name]
        )
    return is_default(getattr(event, name))


def _with(event: Event, **fields: Any) -> Event:
    if isinstance(event, Carried):
        return replace(event, model=event.model.model_copy(update=fields))
    return replace(event, **fields)


def _timeless(event: Event) -> bytes:
    if not isinstance(event, Carried):
        return _encode_in_order(replace(event, event_id="", occurred_at=None))
    data, fields = msgspec.json.decode(to_json(event.model)), fields_of(type(event.model))
    for name in ("event_id", "occurred_at"):
        if name in fields:
            data.pop(fields[name].key, None)
    return _encode_in_order((event.event_type, _unordered(data)))


def _unordered(data: Any) -> Any:
    """A list may have been a set, whose order differs from one process to the next."""
    if isinstance(data, dict):
        return {key: _unordered(data[key]) for key in sorted(data)}
    return (
        sorted(map(_unordered, data), key=msgspec.json.encode) if isinstance(data, list) else data
    )
