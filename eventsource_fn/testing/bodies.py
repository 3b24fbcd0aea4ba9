"""What the test kit accepts as a message."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from ..app.models import is_event_class
from ..codec.encoding import Message, encode, wrap

Body = object  # an event of any class, a mapping, text or bytes


def message_of(body: Body) -> Message:
    if isinstance(body, Message):
        return body
    if is_event_class(type(body)):
        return encode(body)
    if isinstance(body, Mapping):
        return wrap(msgspec.json.encode(body))
    if not isinstance(body, str | bytes):
        raise TypeError(f"each body is an event, a dict, text or bytes, not {body!r:.60}")
    return wrap(body.encode() if isinstance(body, str) else body)
