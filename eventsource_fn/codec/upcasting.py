"""Pass a stored event through the app's upcasts, which give it today's shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from ..app.errors import DeserializationError
from ..app.manifest import Upcast
from ..app.text import describe, one_line
from .content import Content, Fields
from .lenient import folded


class _StoredFloat(float):
    """Keeps its digits, so that a number which is left alone still makes an exact Decimal."""

    def __init__(self, text: str) -> None:
        self.text = text


def _as_stored(value: object) -> Raw:
    if not isinstance(value, _StoredFloat):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return Raw(value.text)


_decode = msgspec.json.Decoder(dict[str, Any], float_hook=_StoredFloat).decode
_encode = msgspec.json.Encoder(enc_hook=_as_stored).encode


class Upcaster:
    def __init__(self, upcasts: Mapping[str, Sequence[Upcast]], type_fields: Iterable[str]) -> None:
        self._upcasts = upcasts
        self._type_fields = tuple(type_fields)

    def apply(self, event_type: str, content: Content) -> tuple[str, Content]:
        """The event's type and content of today."""
        if content.fields is None:
            raise DeserializationError(content.problem)
        data, path = _decode(content.body), [event_type]
        while True:
            event_type, data = self._until_renamed(path[-1], data)
            if event_type == path[-1]:
                break
            if event_type in path:
                circle = one_line(" to ".join([*path, event_type]))
                raise DeserializationError(f"the upcasts go in a circle: {circle}")
            path.append(event_type)
        times = {
            name: content.fields[name] for name in content.fields if folded(name) == "occurredat"
        }
        try:
            body = _encode(times | data)
        except TypeError as error:
            raise DeserializationError(f"the upcast of {path[0]} gave no JSON: {error}") from None
        return event_type, replace(
            content, body=body, fields=msgspec.json.decode(body, type=Fields)
        )

    def _until_renamed(self, event_type: str, data: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        for upcast in self._upcasts.get(event_type, ()):
            before = {field: data.get(field) for field in self._type_fields}
            data = _call(upcast, data)
            for field, old in before.items():
                new = data.get(field)
                if isinstance(new, str) and new not in (old, event_type):
                    return new, data
        return event_type, data


def _call(upcast: Upcast, data: dict[str, Any]) -> dict[str, Any]:
    name = getattr(upcast, "__name__", repr(upcast))
    try:
        result: object = upcast(data)
    except Exception as error:
        raise DeserializationError(f"the upcast {name} raised {describe(error)}") from None
    if not isinstance(result, dict):
        raise DeserializationError(
            f"the upcast {name} must return a dict, not {type(result).__name__}"
        )
    return result
