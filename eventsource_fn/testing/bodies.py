"""What the test kit accepts as a message."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from ..app.events import Event
from ..codec.encoding import Message, encode, wrap

Body = Event | Mapping[str, Any] | str | bytes


def message_of(body: Body) -> Message:
    if isinstance(body, Event):
        return encode(body)
    if isinstance(body, Mapping):
        return wrap(msgspec.json.encode(body))
    if not isinstance(body, str | bytes):
        raise TypeError(f"each body is an event, a dict, text or bytes, not {body!r:.60}")
    return wrap(body.encode() if isinstance(body, str) else body)
