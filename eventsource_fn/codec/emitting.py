"""Collect what a handler emits, with ids that are the same on every attempt."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from ..app.events import DomainEvent, Event
from ..app.ids import derived_id, is_default
from .encoding import encode


class Outbox:
    """`identity` is the app's name, the handler's name, and the scope of the cause's id."""

    __slots__ = ("_identity", "_is_open", "_repeats", "cause", "events")

    def __init__(self, cause: Event, identity: tuple[str, ...]) -> None:
        self.events: list[Event] = []
        self.cause = cause
        self._identity = identity
        self._repeats: dict[str, int] = {}
        self._is_open = True

    @property
    def idempotency_key(self) -> str:
        return derived_id(*self._identity, str(self.cause.event_id))

    def add(self, event: Event) -> Event:
        if not self._is_open:
            raise RuntimeError("ctx.emit was called after its handler had finished")
        encode(event)  # A bad event is reported at the line that emitted it.
        self.events.append(event := self._with_stable_ids(event))
        return event

    def close(self) -> tuple[Event, ...]:
        self._is_open = False
        return tuple(self.events)

    def _with_stable_ids(self, event: Event) -> Event:
        cause = self.cause
        if isinstance(event, DomainEvent) and is_default(event.correlation_id):
            if isinstance(cause, DomainEvent):
                event = replace(event, correlation_id=cause.correlation_id)
            else:
                correlation = type(event.correlation_id)(derived_id(cause.event_id))
                event = replace(event, correlation_id=correlation)
        if not is_default(event.event_id) or event.event_id == cause.event_id:
            return event
        timeless = replace(event, event_id="", occurred_at=None)
        content = derived_id(msgspec.json.encode(timeless, order="deterministic"))
        # Two equal events from one run are two events.
        self._repeats[content] = repeat = self._repeats.get(content, 0) + 1
        return replace(event, event_id=derived_id(self.idempotency_key, content, str(repeat)))
