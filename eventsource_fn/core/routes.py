"""Which class decodes a wire name, and which handlers take it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from .errors import ConfigurationError
from .events import UNNAMED, Event, RawEvent, Tick, wire_name
from .handlers import Handler
from .ids import default_id


class Route(msgspec.Struct, frozen=True):
    name: str
    cls: type[Event]
    decode: Callable[[bytes], Any]
    handlers: tuple[Handler, ...]
    names: tuple[str, ...]


Shortcut = tuple[Callable[[bytes], Any], dict[type[Event], Route]]


class Routes:
    def __init__(self, default_event: type[Event] | None) -> None:
        self.handlers: dict[str, Handler] = {}
        self.jobs: dict[str, Handler] = {}
        self.ignored: set[str] = set()
        self._default = [default_event] if default_event else []
        self._by_name: dict[str, Route] | None = None
        self.shortcut: Shortcut | None = None

    def add(self, handler: Handler) -> None:
        if handler.name in self.handlers or handler.name in self.jobs:
            raise ConfigurationError(
                f"two handlers are named {handler.name}: rename one, or pass name="
            )
        if handler.schedule:
            self.jobs[handler.name] = handler
            return
        if Tick in handler.event_classes:
            raise ConfigurationError(f"{handler.name} takes a Tick: register it with @app.schedule")
        self._classes([*self.handlers.values(), handler])
        self.handlers[handler.name] = handler
        self._by_name = self.shortcut = None

    def by_name(self) -> dict[str, Route]:
        # Built on first use, when the subclasses of handled classes have all been defined.
        if self._by_name is None:
            classes = self._classes(self.handlers.values())
            self._by_name = {name: self._route(cls) for name, cls in classes.items()}
        return self._by_name

    def build_shortcut(self) -> Shortcut:
        """One decoder for the handled classes whose default id can be told from a given one."""
        routes = [it for it in self.by_name().values() if it.handlers and _has_our_id(it.cls)]
        tag_field = routes[0].cls.__struct_config__.tag_field if routes else None
        by_class = {it.cls: it for it in routes if it.cls.__struct_config__.tag_field == tag_field}
        # With a single class, msgspec would accept a message that names no type.
        union = msgspec.defstruct("Nothing", [], tag=UNNAMED, tag_field=tag_field)
        for cls in by_class:
            union |= cls  # type: ignore[assignment]
        self.shortcut = msgspec.json.Decoder(union, strict=False).decode, by_class
        return self.shortcut

    def _route(self, cls: type[Event]) -> Route:
        handlers = self.handlers_of(cls)
        try:
            decode = msgspec.json.Decoder(cls, strict=False).decode
            _refuse_unknown_types(msgspec.inspect.type_info(cls), set())
        except (TypeError, NameError) as error:
            raise ConfigurationError(f"{cls.__name__} cannot be decoded: {error}") from None
        return Route(wire_name(cls), cls, decode, handlers, tuple(each.name for each in handlers))

    def handlers_of(self, cls: type[Event]) -> tuple[Handler, ...]:
        found = (h for h in self.handlers.values() if issubclass(cls, h.event_classes))
        # Sorted, so that registration order changes nothing, not even an error's text.
        return tuple(sorted(found, key=lambda handler: handler.name))

    def _classes(self, handlers: Iterable[Handler]) -> dict[str, type[Event]]:
        named = [cls for handler in handlers for cls in handler.event_classes] + self._default
        classes: dict[str, type[Event]] = {}
        for cls in (each for base in named for each in _family(base)):
            other = classes.setdefault(wire_name(cls), cls)
            if other is not cls:
                raise ConfigurationError(
                    f"{other.__module__}.{other.__qualname__} and {cls.__module__}."
                    f"{cls.__qualname__} are both {wire_name(cls)!r} on the wire: give one a tag="
                )
        return classes


def _refuse_unknown_types(info: object, seen: set[int]) -> None:
    """msgspec accepts any class as a field's type, and then refuses every value for it."""
    if isinstance(info, msgspec.inspect.CustomType) and info.cls is not object:
        raise TypeError(
            f"a field has the type {info.cls.__name__}; use a JSON type, a msgspec.Struct "
            "or a dataclass"
        )
    if isinstance(info, tuple):
        for part in info:
            _refuse_unknown_types(part, seen)
    elif isinstance(info, msgspec.inspect.Type | msgspec.inspect.Field) and id(info) not in seen:
        seen.add(id(info))
        _refuse_unknown_types(msgspec.structs.astuple(info), seen)


def _has_our_id(cls: type[Event]) -> bool:
    return msgspec.structs.fields(cls)[0].default_factory is default_id


def _family(cls: type[Event]) -> Iterator[type[Event]]:
    # Under `Event` lie the classes of every other app in the process.
    if cls in (Event, RawEvent):
        return
    if wire_name(cls) != UNNAMED:
        yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
