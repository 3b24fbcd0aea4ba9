"""Read and write users' own classes, each with its own library's validation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw

from ..app.errors import ConfigurationError, DeserializationError
from ..app.ids import as_uuid
from ..app.models import (
    IMMUTABLE,
    Carried,
    attribute_of,
    carry,
    fields_of,
    is_model_class,
    is_pydantic,
    per_class,
    type_name,
)
from ..app.text import one_line
from .lenient import spelling_of
from .pydantic_fields import from_json, to_json
from .structs import lenient_decoder

_ENVELOPE = ("event_type", "event_id", "occurred_at")

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class ModelAdapter:
    def __init__(self, cls: type) -> None:
        if hasattr(cls, "model_rebuild"):
            try:
                cls.model_rebuild()
            except NameError as error:
                raise ConfigurationError(
                    f"{cls.__name__} cannot be decoded: {one_line(str(error))}"
                ) from None
        self._cls = cls
        self._fields = fields = fields_of(cls)
        self._decode = (
            functools.partial(_validate, cls) if is_pydantic(cls) else lenient_decoder(cls)
        )
        self._keys = {name: fields[name].key if name in fields else name for name in _ENVELOPE}
        # A class may forbid unknown keys, or keep them.
        self._left_out = set(_ENVELOPE) - {field.key for field in fields.values()}
        tag_field = cls.__struct_config__.tag_field if issubclass(cls, msgspec.Struct) else None
        self.type_field = tag_field or self._keys["event_type"]
        self.id_field = self._keys["event_id"]
        # With no type for a default, a field of that name holds something else.
        has_own_type = "event_type" in fields and isinstance(fields["event_type"].default, str)
        envelope = _ENVELOPE if has_own_type else _ENVELOPE[1:]
        self.required_keys = spelling_of(cls).required_keys
        self.data_keys = frozenset(it.key for name, it in fields.items() if name not in envelope)
        # The envelope's keys, but for those where the class has a field for something else.
        self._written = {self._keys[name]: name for name in _ENVELOPE if self._can_hold(name)}
        self._takes_a_uuid = bool(self._keys_of("event_id", "uuid"))
        self._id_keys = self._keys_of("event_id", "uuid") or self._keys_of("event_id", "str")
        self._time_keys = self._keys_of("occurred_at", "datetime")
        self._has_aliased_id = "event_id" in fields and bool(fields["event_id"].other_keys)

    def build(
        self, given: Mapping[str, Raw], event_id: str, sent_at: Callable[[], datetime]
    ) -> Carried:
        model = self._read(given, event_id, sent_at)
        if self._has_aliased_id:
            event_id = str(model.event_id or event_id)
        return carry(model, event_id, sent_at)

    def _read(
        self, given: Mapping[str, Raw], event_id: str, sent_at: Callable[[], datetime]
    ) -> Any:
        fields: dict[str, Any] = {k: v for k, v in given.items() if k not in self._left_out}
        # A default of the class's own would differ from one attempt to the next.
        if _lacks(given, self._id_keys):
            fields[self.id_field] = as_uuid(event_id) if self._takes_a_uuid else event_id
        if _lacks(given, self._time_keys):
            fields[self._keys["occurred_at"]] = sent_at()
        return self._decode(msgspec.json.encode(fields))

    def write(self, event: Carried) -> bytes:
        """Raises unless a consumer would get the same data back."""
        fields: dict[str, Any] = _decode_fields(to_json(event.model))
        own = attribute_of(event.model, "event_type")
        if own and getattr(own, "value", own) != event.event_type:
            raise ValueError(
                f"its event_type is {own!r}, but its class stands for {type_name(self._cls)!r}"
            )
        envelope = {key: getattr(event, name) for key, name in self._written.items()}
        own_fields = {k: v for k, v in fields.items() if k not in envelope or _is_set(v)}
        body = msgspec.json.encode({**envelope, **own_fields})
        arrived = self._read(_decode_fields(body), event.event_id, lambda: event.occurred_at)
        _refuse_changes(event.model, arrived, "", skipped=_ENVELOPE)
        return body

    def _can_hold(self, name: str) -> bool:
        """Unless the class has a field of that name for something else."""
        kinds = {"event_id": ("str", "uuid"), "occurred_at": ("datetime",)}.get(name, ("",))
        field = self._fields.get(name)
        return not field or any(kind in field.annotation.lower() for kind in kinds)

    def _keys_of(self, name: str, kind: str) -> tuple[str, ...]:
        """Where the class reads that field from; nowhere if it has none of that kind."""
        field = self._fields.get(name)
        if not field or kind not in field.annotation.lower():
            return ()
        return field.other_keys or (field.key,)


adapter_of: Callable[[type], ModelAdapter] = per_class(ModelAdapter)


def _refuse_changes(sent: Any, arrived: Any, path: str, skipped: tuple[str, ...] = ()) -> None:
    """A change of form is none, as when a UUID in a `dict[str, Any]` arrives as text."""
    if is_model_class(type(sent)) and is_model_class(type(arrived)):
        if type_name(type(sent)) != type_name(type(arrived)):
            raise ValueError(f"`{path}` would arrive as a {type(arrived).__name__}")
        for name, field in fields_of(type(sent)).items():
            if field.is_sent and name not in skipped:
                values = getattr(sent, name, None), getattr(arrived, name, None)
                if type(values[0]) not in IMMUTABLE or values[0] != values[1]:
                    _refuse_changes(*values, f"{path}.{name}".lstrip("."))
    elif isinstance(sent, dict) and isinstance(arrived, dict):
        _refuse_changes(list(sent.values()), list(arrived.values()), path)
    elif (
        isinstance(sent, list | tuple)
        and isinstance(arrived, list | tuple)
        and len(sent) == len(arrived)
    ):
        for pair in zip(sent, arrived, strict=True):
            _refuse_changes(*pair, path)
    elif (arrived is None or type(sent) is type(arrived)) and sent != arrived:
        raise ValueError(f"`{path}` would arrive changed: check its aliases and validators")


def _lacks(given: Mapping[str, Raw], keys: tuple[str, ...]) -> bool:
    return bool(keys) and not any(map(_is_set, map(given.get, keys)))


def _is_set(value: Raw | None) -> bool:
    return value is not None and bytes(value) not in (b"null", b'""')


def _validate(cls: type, body: bytes) -> object:
    try:
        return from_json(cls, spelling_of(cls).respell(body))
    except ValueError as error:
        raise DeserializationError(one_line(str(error), 500)) from None
