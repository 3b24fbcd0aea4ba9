"""Read a function's signature into a subscription."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from .errors import ConfigurationError
from .lifespan import Lifespan
from .signatures import Function, Need, Reader, name_of, routine_of

if TYPE_CHECKING:
    from .schedules import Schedule

Dedupe = bool | Callable[[Any], object]


class Handler(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    function: Callable[..., Any]
    event_classes: tuple[type, ...]
    needs: tuple[Need, ...]
    is_async: bool
    timeout: float  # inf for none
    dedupe: Dedupe
    middleware: tuple[Function, ...] = ()  # outermost first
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
    name, plain = name or name_of(function), routine_of(function)
    try:
        if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
            raise ConfigurationError("it is a generator, so its body would never run")
        check_timeout(timeout)
        if not isinstance(dedupe, bool) and not callable(dedupe):
            raise ConfigurationError("dedupe must be True or a function of the event")
        classes, needs = Reader(scope).handler(function)
    except ConfigurationError as error:
        raise ConfigurationError(f"handler {name}: {error}") from None
    return Handler(
        name=name,
        function=function,
        event_classes=classes,
        needs=needs,
        is_async=inspect.iscoroutinefunction(plain),
        timeout=timeout,
        dedupe=dedupe,
    )


def check_timeout(timeout: object) -> None:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ConfigurationError(
            f"timeout must be a number of seconds above 0, or math.inf for none, not {timeout!r}"
        )
