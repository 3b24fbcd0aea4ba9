"""Users' own classes as events: pydantic models, dataclasses and plain structs.

pydantic is never imported here: its classes carry all that is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from .errors import ConfigurationError
from .events import Event, wire_name
from .ids import default_id

C = TypeVar("C", bound=type)

_NAME, _KEY = "__event_type__", "__event_key__"


class Field(msgspec.Struct, frozen=True):
    key: str  # in the body
    annotation: str
    default: object  # or else the one value that it can have
    other_keys: tuple[str, ...] = ()  # that its aliases read from
    is_sent: bool = True


class Carried(Event, tag_field="<carried>"):
    """A user's object on its way through the engine, with the envelope that it may lack."""

    event_type: str  # pyright: ignore[reportIncompatibleMethodOverride]
    model: Any

    def copy_of_model(self) -> Any:
        import copy

        return copy.deepcopy(self.model)

    @property
    def ordering_key(self) -> str | None:
        model = self.model
        if key := getattr(type(model), _KEY, None):
            value = key(model)
        else:
            value = getattr(
                model, "ordering_key" if _has(model, "ordering_key") else "aggregate_id", None
            )
        if callable(value):
            raise TypeError(f"{type(model).__name__}.ordering_key must be a field or a @property")
        return None if value is None else str(value)


def as_event(
    name: str | None = None, *, key: str | Callable[[Any], object] | None = None
) -> Callable[[C], C]:
    """Give your own class its type on the wire, and its ordering key: a field, or a function."""
    if name is not None and not (isinstance(name, str) and name):
        raise ConfigurationError('as_event takes the type\'s name, as in @as_event("order.placed")')

    def mark(cls: C) -> C:
        if not is_model_class(cls):
            raise ConfigurationError(
                "as_event goes on a pydantic model or a msgspec.Struct, or above @dataclass; "
                "an Event takes tag= and an ordering_key property"
            )
        if isinstance(key, str) and key not in fields_of(cls) and not hasattr(cls, key):
            raise ConfigurationError(f"{cls.__name__} has no field {key!r} to be its key")
        if name:
            setattr(cls, _NAME, name)
        if key:
            setattr(cls, _KEY, (lambda model: getattr(model, key)) if isinstance(key, str) else key)
        return cls

    return mark


def is_pydantic(cls: object) -> bool:
    return hasattr(cls, "__pydantic_validator__")


def is_model_class(cls: object) -> bool:
    if not isinstance(cls, type) or issubclass(cls, Event):
        return False
    if cls is msgspec.Struct or (cls.__module__, cls.__name__) == ("pydantic.main", "BaseModel"):
        return False
    return (
        is_pydantic(cls) or hasattr(cls, "__dataclass_fields__") or issubclass(cls, msgspec.Struct)
    )


def is_event_class(cls: object) -> bool:
    return is_model_class(cls) or (isinstance(cls, type) and issubclass(cls, Event))


def type_name(cls: type) -> str:
    """The type that the class stands for on the wire."""
    if issubclass(cls, Event):
        return wire_name(cls)
    cls = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
    fields = fields_of(cls)
    field = fields.get("event_type") or next(
        (it for it in fields.values() if it.key == "event_type"), None
    )
    own = field.default if field else getattr(cls, "event_type", None)
    names = (
        vars(cls).get(_NAME),
        getattr(own, "value", own),  # of an enum
        getattr(getattr(cls, "__struct_config__", None), "tag", None),
    )
    return next((name for name in names if name and isinstance(name, str)), cls.__name__)


def _fields_of(cls: Any) -> Mapping[str, Field]:
    if is_pydantic(cls):
        fields = getattr(cls, "model_fields", None) or getattr(cls, "__pydantic_fields__", {})
        return {name: _pydantic_field(name, info) for name, info in fields.items()}
    try:
        info: Any = msgspec.inspect.type_info(cls)
    except (TypeError, NameError) as error:
        raise ConfigurationError(f"{cls.__name__} cannot be decoded: {error}") from None
    return {
        it.name: Field(
            it.encode_name, _outermost(it.type), _only(getattr(it.type, "values", ()), it.default)
        )
        for it in info.fields
    }


def _outermost(info: Any) -> str:
    """Spelled out in full, classes that contain each other would take exponential time."""
    if isinstance(info, msgspec.inspect.Metadata):
        return _outermost(info.type)
    if isinstance(info, msgspec.inspect.UnionType):
        return " | ".join(map(_outermost, info.types))
    return str(info.cls if isinstance(info, msgspec.inspect.CustomType) else type(info).__name__)


def _pydantic_field(name: str, info: Any) -> Field:
    alias, annotation = info.validation_alias, info.annotation
    choices = (getattr(each, "path", [each])[0] for each in getattr(alias, "choices", [alias]))
    return Field(
        alias if isinstance(alias, str) else info.alias or name,
        str(annotation),
        _only(get_args(annotation) if get_origin(annotation) is Literal else (), info.default),
        () if alias is None or isinstance(alias, str) else tuple(map(str, choices)),
        not info.exclude,
    )


def _only(values: tuple[object, ...], default: object) -> object:
    return values[0] if len(values) == 1 else default


fields_of: Callable[[Any], Mapping[str, Field]] = functools.lru_cache(maxsize=4096)(_fields_of)


def carried(event: object) -> Event:
    """Any event as the engine takes it."""
    if isinstance(event, Event):
        return event
    if not is_model_class(type(event)):
        raise TypeError(
            "expected an Event, a pydantic model, a dataclass or a msgspec.Struct, "
            f"not {type(event).__name__}"
        )
    own_id = getattr(event, "event_id", None)
    event_id = default_id() if own_id in (None, "") else str(own_id)
    return carry(event, event_id, lambda: datetime.now(UTC))


def carry(model: object, event_id: str, sent_at: Callable[[], datetime]) -> Carried:
    own = getattr(model, "occurred_at", None)
    moment = own if isinstance(own, datetime) else sent_at()
    return Carried(
        event_type=type_name(type(model)),
        event_id=event_id,
        occurred_at=moment if moment.tzinfo else moment.replace(tzinfo=UTC),
        model=model,
    )


def own_object(event: object) -> Any:
    """An event as its user knows it."""
    return event.model if isinstance(event, Carried) else event


def _has(model: object, name: str) -> bool:
    # Asking the instance would run a property, and hide an AttributeError inside it.
    return hasattr(type(model), name) or name in fields_of(type(model))
