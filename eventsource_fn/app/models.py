"""Users' own classes as events: pydantic models, dataclasses and plain structs.

pydantic is never imported here: its classes carry all that is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, Literal, TypeVar, cast, get_args, get_origin
from uuid import UUID

import msgspec

from .errors import ConfigurationError
from .events import Event, wire_name
from .ids import default_id

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])

IMMUTABLE = frozenset({str, int, float, bool, type(None), bytes, Decimal, UUID, datetime, date})

_NAME, _KEY = "__event_type__", "__event_key__"


def per_class(function: F) -> F:
    """Keep its answers, since pydantic takes microseconds to say that an attribute is missing."""
    return cast(F, functools.lru_cache(maxsize=4096)(function))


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

        return copy.copy(self.model) if _is_flat(self.model) else copy.deepcopy(self.model)

    @property
    def ordering_key(self) -> str | None:
        model = self.model
        value = _key_reader(type(model))(model)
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
        for answers in (type_name, _key_reader):
            cast(Any, answers).cache_clear()
        return cls

    return mark


def is_pydantic(cls: object) -> bool:
    return hasattr(cls, "__pydantic_validator__")


def is_model_class(cls: object) -> bool:
    return isinstance(cls, type) and _is_model_class(cls)


@per_class
def _is_model_class(cls: Any) -> bool:
    if issubclass(cls, Event):
        return False
    if cls is msgspec.Struct or (cls.__module__, cls.__name__) == ("pydantic.main", "BaseModel"):
        return False
    return (
        is_pydantic(cls) or hasattr(cls, "__dataclass_fields__") or issubclass(cls, msgspec.Struct)
    )


def is_event_class(cls: object) -> bool:
    return is_model_class(cls) or (isinstance(cls, type) and issubclass(cls, Event))


@per_class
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


@per_class
def fields_of(cls: Any) -> Mapping[str, Field]:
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


def carried(event: object) -> Event:
    """Any event as the engine takes it."""
    if isinstance(event, Event):
        return event
    if not _is_model_class(type(event)):
        raise TypeError(
            "expected an Event, a pydantic model, a dataclass or a msgspec.Struct, "
            f"not {type(event).__name__}"
        )
    own_id = attribute_of(event, "event_id")
    event_id = default_id() if own_id in (None, "") else str(own_id)
    return carry(event, event_id, lambda: datetime.now(UTC))


def carry(model: object, event_id: str, sent_at: Callable[[], datetime]) -> Carried:
    own = attribute_of(model, "occurred_at")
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


def attribute_of(model: Any, name: str, default: object = None) -> Any:
    """`getattr`, without pydantic's slow way of finding that there is none."""
    if _could_only_be_extra(type(model), name) and not model.__pydantic_extra__:
        return default
    return getattr(model, name, default)


@per_class
def _could_only_be_extra(cls: Any, name: str) -> bool:
    lookup = getattr(cls, "__getattr__", None)
    return getattr(lookup, "__module__", "") == "pydantic.main" and not _has(cls, name)


@per_class
def _key_reader(cls: Any) -> Callable[[Any], object]:
    name = "ordering_key" if _has(cls, "ordering_key") else "aggregate_id"
    return getattr(cls, _KEY, None) or (lambda model: attribute_of(model, name))


def _has(cls: type, name: str) -> bool:
    # Asking an instance would run a property, and hide an AttributeError inside it.
    return hasattr(cls, name) or name in fields_of(cls)


def _is_flat(model: Any) -> bool:
    """Whether it is a pydantic model that holds nothing that could be changed in place."""
    return (
        getattr(model, "__pydantic_private__", True) is None
        and not model.__pydantic_extra__
        and IMMUTABLE.issuperset(map(type, vars(model).values()))
    )
