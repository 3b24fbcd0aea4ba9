"""What a handler may know about its delivery, and its way to emit events."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, Protocol

from .events import Event


class _Outbox(Protocol):
    events: list[Event]

    @property
    def idempotency_key(self) -> str: ...

    def add(self, event: Event) -> Event: ...


class Context:
    """The optional second argument of a handler.

    `attempt` counts from 1, `message_id` and `headers` are the transport's, and `state` is
    what the app's lifespan yielded.
    """

    __slots__ = ("_deadline", "_outbox", "attempt", "headers", "message_id", "state")

    def __init__(
        self,
        outbox: _Outbox,
        attempt: int,
        message_id: str,
        headers: Mapping[str, str],
        state: Any,
        deadline: float,
    ) -> None:
        self.attempt = attempt
        self.message_id = message_id
        self.headers = headers
        self.state = state
        self._outbox = outbox
        self._deadline = deadline

    @property
    def idempotency_key(self) -> str:
        """A UUID from the app, the handler and the event's id: the same on every attempt."""
        return self._outbox.idempotency_key

    @property
    def emitted(self) -> list[Event]:
        """The events that this handler has emitted so far."""
        return list(self._outbox.events)

    def remaining(self) -> float:
        """Seconds until the handler's timeout or the function's deadline; `inf` with neither."""
        return max(self._deadline - time.monotonic(), 0.0)

    def emit(self, event: Event) -> Event:
        """Publish `event` once this handler has succeeded. Returns it with its final id."""
        return self._outbox.add(event)
