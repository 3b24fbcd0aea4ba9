"""Find out from a function's parameters what to call it with."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Annotated, Any

import msgspec

from .context import Context
from .errors import ConfigurationError
from .events import Event
from .models import is_event_class

Function = Callable[..., Any]


class _Marker(msgspec.Struct, frozen=True, eq=False):
    provider: Function


def Depends(provider: Function) -> Any:  # noqa: N802
    """Marks a parameter, in `Annotated` or as its default, that `provider` supplies."""
    return _Marker(provider)


class Given(StrEnum):
    EVENT = "event"
    CONTEXT = "context"


class Need(msgspec.Struct, frozen=True):
    source: Given | Provider
    keyword: str | None  # None if it is passed by position


class Provider(msgspec.Struct, frozen=True):
    function: Function
    needs: tuple[Need, ...]
    is_async: bool
    has_exit: bool  # a generator, with or without contextlib's decorator


class Reader(msgspec.Struct, frozen=True):
    """`scope` resolves annotations that name what is local to the registering function."""

    scope: Mapping[str, Any]
    event_classes: tuple[type, ...] = ()  # the handler's
    path: tuple[Function, ...] = ()  # the providers that lead here

    def handler(self, function: Function) -> tuple[tuple[type, ...], bool, tuple[Need, ...]]:
        """The classes of the events that it takes, whether in a list, and all that it needs."""
        parameters = _parameters(function)
        if not parameters or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
            raise ConfigurationError(_PARAMETERS)
        first, *others = parameters
        annotation, is_list = _without_list(self._hint(function, first))
        reader = Reader(self.scope, alternatives(annotation))
        sources: list[Given | Provider | None] = [Given.EVENT]
        for place, each in enumerate(others):
            sources.append(reader._source(function, each))
            if sources[-1] is None and each.default is each.empty:
                if place or each.annotation is not each.empty or each.kind is each.KEYWORD_ONLY:
                    raise ConfigurationError(f"nothing supplies `{each.name}`: {_PARAMETERS}")
                sources[-1] = Given.CONTEXT
        if not all(map(is_event_class, reader.event_classes)):
            raise ConfigurationError(
                "annotate its first parameter with a subclass of Event, a pydantic model, a "
                "dataclass or a msgspec.Struct, or with a union of them"
                + (
                    f", not {annotation.__name__ if isinstance(annotation, type) else annotation}"
                    if annotation
                    else ""
                )
            )
        return reader.event_classes, is_list, _needs(parameters, sources)

    def provider(self, function: Function) -> Provider:
        if not callable(function):
            raise ConfigurationError(f"a provider is a function, not {function!r:.60}")
        if function in self.path:
            cycle = " needs ".join(map(name_of, (*self.path, function)))
            raise ConfigurationError(f"the providers form a cycle: {cycle}")
        reader = Reader(self.scope, self.event_classes, (*self.path, function))
        parameters = _parameters(function)
        sources = [
            reader._source(function, each) or reader._event(function, each) for each in parameters
        ]
        inner = inspect.unwrap(routine := routine_of(function))
        is_async_generator = inspect.isasyncgenfunction(inner)
        is_async = any(map(inspect.iscoroutinefunction, (routine, inner))) or is_async_generator
        has_exit = is_async_generator or inspect.isgeneratorfunction(inner)
        return Provider(function, _needs(parameters, sources), is_async, has_exit)

    def _source(self, function: Function, parameter: inspect.Parameter) -> Given | Provider | None:
        marker = parameter.default
        if not isinstance(marker, _Marker):
            try:
                hint = self._hint(function, parameter)
            except (ConfigurationError, TypeError, AttributeError):
                # One with a default may be the function's own, whose annotation need not resolve.
                is_ours = any(word in str(parameter.annotation) for word in ("Context", "Depends"))
                if marker is parameter.empty or is_ours:
                    raise
                return None
            marker = next((it for it in _metadata(hint) if isinstance(it, _Marker)), None)
            if marker is None:
                cls = alternatives(hint)[0]
                return Given.CONTEXT if (typing.get_origin(cls) or cls) is Context else None
        try:
            return self.provider(marker.provider)
        except ConfigurationError as error:
            raise ConfigurationError(f"parameter `{parameter.name}`: {error}") from None

    def _event(self, function: Function, parameter: inspect.Parameter) -> Given | None:
        if parameter.default is not parameter.empty:
            return None
        classes = alternatives(_without_list(self._hint(function, parameter))[0])
        if not all(map(is_event_class, classes)):
            if parameter.name == "event":
                return Given.EVENT
            raise ConfigurationError(
                f"nothing supplies `{parameter.name}` of {name_of(function)}: a provider takes the "
                "event, a Context and other Depends"
            )
        for given in filter(is_event_class, self.event_classes):
            if not issubclass(given, classes) and Event not in classes:
                raise ConfigurationError(
                    f"`{parameter.name}` of {name_of(function)} does not take a {given.__name__}"
                )
        return Given.EVENT

    def _hint(self, function: Function, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return None
        module = getattr(inspect.unwrap(routine_of(function)), "__globals__", {})
        holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            hints = typing.get_type_hints(holder, module, {**self.scope, **module}, True)
        except NameError as error:
            raise ConfigurationError(
                f"parameter `{parameter.name}`: {error}: define or import it above the handler"
            ) from None
        return hints["it"]


_PARAMETERS = (
    "its parameters must be the event, or for a job the Tick, and then optionally a Context and "
    "any Depends; register a method as app.handler(instance.method)"
)


def with_overrides(
    needs: tuple[Need, ...], overrides: Mapping[Function, Function]
) -> tuple[Need, ...]:
    """A fake may itself depend on the provider that it replaces."""

    def replaced(source: Given | Provider) -> Given | Provider:
        if isinstance(source, Given):
            return source
        others = {real: fake for real, fake in overrides.items() if real != source.function}
        if source.function in overrides:
            source = Reader({}).provider(overrides[source.function])
        return msgspec.structs.replace(source, needs=with_overrides(source.needs, others))

    return tuple(Need(replaced(need.source), need.keyword) for need in needs)


def has_plain_provider(needs: tuple[Need, ...]) -> bool:
    providers = [need.source for need in needs if isinstance(need.source, Provider)]
    return any(not each.is_async or has_plain_provider(each.needs) for each in providers)


def routine_of(function: Function) -> Any:
    """The `def` behind a partial, a class or a callable object."""
    plain: Any = getattr(function, "func", function)
    if inspect.isroutine(plain):
        return plain
    return getattr(plain, "__init__" if isinstance(plain, type) else "__call__")


def name_of(function: Function) -> str:
    plain = getattr(function, "func", function)
    return str(getattr(plain, "__name__", type(plain).__name__))


def accepts(function: object, count: int) -> bool:
    """Whether it can be called with so many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def alternatives(annotation: Any) -> tuple[Any, ...]:
    annotation = getattr(annotation, "__value__", annotation)  # a `type` statement's alias
    if typing.get_origin(annotation) is Annotated:
        return alternatives(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(each for part in typing.get_args(annotation) for each in alternatives(part))
    return (annotation,)


def _without_list(annotation: Any) -> tuple[Any, bool]:
    first, *others = alternatives(annotation)
    is_list = typing.get_origin(first) is list and not others
    return (typing.get_args(first)[0] if is_list else annotation), is_list


def _metadata(annotation: Any) -> tuple[object, ...]:
    return getattr(getattr(annotation, "__value__", annotation), "__metadata__", ())


def _parameters(function: Function) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in, such as `dict`
        return []
    return [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]


def _needs(
    parameters: list[inspect.Parameter], sources: list[Given | Provider | None]
) -> tuple[Need, ...]:
    # By position wherever possible, since a decorator's wrapper may take nothing but *args.
    needs: list[Need] = []
    for place, (parameter, source) in enumerate(zip(parameters, sources, strict=True)):
        by_position = place == len(needs) and parameter.kind is not parameter.KEYWORD_ONLY
        if source:
            needs.append(Need(source, None if by_position else parameter.name))
    return tuple(needs)
