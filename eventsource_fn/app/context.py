"""What a handler may know about its delivery, and its way to emit events."""

from __future__ import annotations

import time
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from .events import Event
from .models import own_object

E = TypeVar("E")

if TYPE_CHECKING:
    # Only for type checkers, which bring it along: a default lets a bare `Context` pass.
    import typing_extensions

    State = typing_extensions.TypeVar("State", default=Any)
else:
    State = TypeVar("State")


class _Outbox(Protocol):
    cause: Event

    @property
    def events(self) -> list[Event]: ...

    @property
    def idempotency_key(self) -> str: ...

    def add(self, event: object, /) -> Event: ...


class Context(Generic[State]):
    """What a handler, a provider or a middleware may know about the call.

    `attempt` counts from 1, `message_id` and `headers` are the transport's, and `state` is
    what the app's lifespan yielded.
    """

    __slots__ = (
        "_deadline",
        "_outbox",
        "attempt",
        "handler",
        "headers",
        "message_id",
        "platform",
        "replayed",
        "source",
        "state",
    )

    def __init__(
        self,
        outbox: _Outbox,
        handler: str,
        attempt: int,
        message_id: str,
        headers: Mapping[str, str],
        state: State,
        deadline: float,
        *,
        source: str = "",
        replayed: bool = False,
        platform: Any = None,
    ) -> None:
        self.handler = handler
        self.attempt = attempt
        self.message_id = message_id
        self.headers = headers
        self.state = state
        self.source = source
        self.replayed = replayed
        self.platform = platform
        self._outbox = outbox
        self._deadline = deadline

    @property
    def event_id(self) -> str:
        return self._outbox.cause.event_id

    @property
    def event_type(self) -> str:
        return self._outbox.cause.event_type

    @property
    def occurred_at(self) -> datetime:
        return self._outbox.cause.occurred_at

    @property
    def idempotency_key(self) -> str:
        """A UUID from the app, the handler and the event's id: the same on every attempt."""
        return self._outbox.idempotency_key

    @property
    def emitted(self) -> list[Any]:
        """The events that this handler has emitted so far."""
        return [own_object(event) for event in self._outbox.events]

    def remaining(self) -> float:
        """Seconds until the handler's timeout or the function's deadline; `inf` with neither."""
        return max(self._deadline - time.monotonic(), 0.0)

    def emit(self, event: E) -> E:
        """Publish `event` once this handler has succeeded. Returns it with its final id."""
        return cast(E, own_object(self._outbox.add(event)))
