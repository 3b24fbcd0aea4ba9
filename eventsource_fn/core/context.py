"""What a handler may know about its delivery, and its way to emit events."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from .encoding import encode
from .events import DomainEvent, Event
from .ids import derived_id, is_default
from .messages import NO_HEADERS


class Context:
    """The optional second argument of a handler.

    `attempt` counts from 1, `message_id` and `headers` are the transport's, and `state` is
    what the app's lifespan yielded.
    """

    __slots__ = (
        "_deadline",
        "_emitted",
        "_event",
        "_identity",
        "_open",
        "_repeats",
        "attempt",
        "headers",
        "message_id",
        "state",
    )

    def __init__(
        self,
        event: Event,
        identity: tuple[str, ...],
        attempt: int = 1,
        message_id: str = "",
        headers: Mapping[str, str] = NO_HEADERS,
        state: Any = None,
        deadline: float = math.inf,
    ) -> None:
        self.attempt = attempt
        self.message_id = message_id
        self.headers = headers
        self.state = state
        self._event = event
        self._identity = identity
        self._deadline = deadline
        self._emitted: tuple[Event, ...] | list[Event] = ()
        self._repeats: dict[str, int] | None = None
        self._open = True

    @property
    def idempotency_key(self) -> str:
        """A UUID from the app, the handler and the event's id: the same on every attempt."""
        return derived_id(*self._identity, str(self._event.event_id))

    @property
    def emitted(self) -> list[Event]:
        """The events that this handler has emitted so far."""
        return list(self._emitted)

    def remaining(self) -> float:
        """Seconds until the handler's timeout or the function's deadline; `inf` with neither."""
        return max(self._deadline - time.monotonic(), 0.0)

    def emit(self, event: Event) -> Event:
        """Publish `event` once this handler has succeeded. Returns it with its final id."""
        if not self._open:
            raise RuntimeError("ctx.emit was called after its handler had finished")
        encode(event)  # A bad event is reported at the line that emitted it.
        event = self._with_stable_ids(event)
        if not isinstance(self._emitted, list):
            self._emitted = []
        self._emitted.append(event)
        return event

    def _close(self) -> tuple[Event, ...]:
        self._open = False
        return tuple(self._emitted)

    def _with_stable_ids(self, event: Event) -> Event:
        cause = self._event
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
        self._repeats = repeats = self._repeats or {}
        repeats[content] = repeats.get(content, 0) + 1
        event_id = derived_id(self.idempotency_key, content, str(repeats[content]))
        return replace(event, event_id=event_id)
