"""Read a function's signature into a subscription."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from .context import Context
from .errors import ConfigurationError
from .events import Event
from .lifespan import Lifespan

if TYPE_CHECKING:
    from .schedules import Schedule

Dedupe = bool | Callable[[Any], object]

_PARAMETERS = (
    "its parameters must be the event, or for a job the Tick, and then optionally a Context; "
    "register a method as app.handler(instance.method)"
)


class Handler(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    function: Callable[..., Any]
    event_classes: tuple[type[Event], ...]
    takes_context: bool
    is_async: bool
    timeout: float  # inf for none
    dedupe: Dedupe
    lifespan: Lifespan | None = None
    schedule: Schedule | None = None


def inspect_handler(
    function: Callable[..., Any],
    name: str | None,
    timeout: float,
    dedupe: Dedupe,
    scope: Mapping[str, Any],
) -> Handler:
    """`scope` resolves annotations that name classes local to the registering function."""
    if not callable(function) or isinstance(function, type):
        raise ConfigurationError(
            f"a handler is a function, not {function!r}: the annotation of its first "
            "parameter chooses the events"
        )
    plain: Any = getattr(function, "func", function)  # inside a functools.partial
    name = name or getattr(plain, "__name__", type(plain).__name__)
    if not inspect.isroutine(plain):
        plain = plain.__call__
    try:
        if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
            raise ConfigurationError("it is a generator, so its body would never run")
        check_timeout(timeout)
        if not isinstance(dedupe, bool) and not callable(dedupe):
            raise ConfigurationError("dedupe must be True or a function of the event")
        event, *context = _annotations(function, plain, scope)
        if context and _alternatives(context[0])[0] not in (Context, None):
            raise ConfigurationError(_PARAMETERS)
        classes = _alternatives(event)
        if not all(isinstance(cls, type) and issubclass(cls, Event) for cls in classes):
            raise ConfigurationError(
                "annotate its first parameter with a subclass of Event, or a union of them"
                + (f", not {getattr(event, '__name__', event)}" if event else "")
            )
    except ConfigurationError as error:
        raise ConfigurationError(f"handler {name}: {error}") from None
    return Handler(
        name=name,
        function=function,
        event_classes=classes,
        takes_context=bool(context),
        is_async=inspect.iscoroutinefunction(plain),
        timeout=timeout,
        dedupe=dedupe,
    )


def check_timeout(timeout: object) -> None:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ConfigurationError(
            f"timeout must be a number of seconds above 0, or math.inf for none, not {timeout!r}"
        )


def _annotations(function: Callable[..., Any], plain: Any, scope: Mapping[str, Any]) -> list[Any]:
    """Those of the event and, if it is taken, the context; None where one is missing."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
        positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
        # A second parameter with a default is the handler's own, unless it says `Context`.
        taken = positional[:1] + [
            p for p in positional[1:2] if p.default is p.empty or "Context" in str(p.annotation)
        ]
        written = {p.name: p.annotation for p in taken if p.annotation is not p.empty}
        module = getattr(inspect.unwrap(plain), "__globals__", {})
        holder = types.SimpleNamespace(__annotations__=written)
        hints = typing.get_type_hints(holder, module, {**scope, **module})
    except NameError as error:
        raise ConfigurationError(f"{error}: define or import it above the handler") from None
    required = [
        p
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if not taken or any(p not in taken for p in required):
        raise ConfigurationError(_PARAMETERS)
    return [hints.get(p.name) for p in taken]


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    annotation = getattr(annotation, "__value__", annotation)  # a `type` statement's alias
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(each for part in typing.get_args(annotation) for each in _alternatives(part))
    return (annotation,)
