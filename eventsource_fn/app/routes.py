"""Which class stands for a type's name on the wire, and which handlers take it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from .errors import ConfigurationError
from .events import UNNAMED, Event, RawEvent
from .handlers import Handler
from .models import type_name

ANY_TYPE = "*"


class Route(msgspec.Struct, frozen=True):
    name: str
    cls: type
    handlers: tuple[Handler, ...]


def routes_of(handlers: Sequence[Handler], defaults: Sequence[type]) -> dict[str, Route]:
    classes = classes_of(handlers, defaults)
    return {name: Route(name, cls, handlers_of(cls, handlers)) for name, cls in classes.items()}


def handlers_of(cls: type, handlers: Sequence[Handler]) -> tuple[Handler, ...]:
    found = (
        each
        for each in handlers
        if issubclass(cls, each.event_classes) or Event in each.event_classes
    )
    # Sorted, so that registration order changes nothing, not even an error's text.
    return tuple(sorted(found, key=lambda handler: handler.name))


def classes_of(handlers: Sequence[Handler], defaults: Sequence[type]) -> dict[str, type]:
    """By wire name, with their subclasses. Raises if two have the same name."""
    named = [cls for handler in handlers for cls in handler.event_classes]
    classes: dict[str, type] = {}
    for cls in (each for base in [*named, *defaults] for each in _family(base)):
        other = classes.setdefault(type_name(cls), cls)
        if other is not cls:
            raise ConfigurationError(
                f"{other.__module__}.{other.__qualname__} and {cls.__module__}."
                f"{cls.__qualname__} are both {type_name(cls)!r} on the wire: "
                "rename one, with tag= or @as_event"
            )
    return classes


def _family(cls: Any) -> Iterator[type]:
    # Under `Event` lie the classes of every other app in the process.
    if cls in (Event, RawEvent):
        return
    if type_name(cls) != UNNAMED:
        yield cls
    for subclass in cls.__subclasses__():
        # One that has merely inherited its parent's `event_type` is no type of its own.
        yield from (
            it
            for it in _family(subclass)
            if issubclass(it, Event) or type_name(it) != type_name(cls)
        )
