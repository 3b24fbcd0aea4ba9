"""The app: its handlers, its jobs and its settings."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

from msgspec.structs import replace

from .context import Context
from .errors import ConfigurationError
from .events import Event, Tick, refuse_unclear_bytes
from .handlers import DEFAULT_TIMEOUT, Dedupe, Emits, Handler, check_timeout, inspect_handler
from .lifespan import Lifespan
from .manifest import BodyDecoder, Manifest, Upcast
from .models import carried, is_event_class, type_name
from .policy import RetryPolicy
from .routes import classes_of, routes_of
from .signatures import Function, accepts, name_of, routine_of

if TYPE_CHECKING:
    from ..delivery.letters import DeadLetter
    from ..hosts.in_process import InProcess

F = TypeVar("F", bound=Callable[..., Any])
U = TypeVar("U", bound=Upcast)
M = TypeVar(
    "M", bound=Callable[[Any, Context[Any], Callable[[], Awaitable[None]]], Awaitable[object]]
)
H = TypeVar("H", bound=Callable[["DeadLetter"], object])


class CanPublish(Protocol):
    async def publish(self, *events: Any) -> None: ...


class App:
    """A named set of handlers. The name is the default consumer group."""

    def __init__(
        self,
        name: str,
        *,
        max_retries: int | None = None,
        retry_delay: float | None = None,
        max_postponements: int = 100,
        concurrency: int = 32,
        lifespan: Any = None,
        type_field: str | None = None,
        id_field: str | None = None,
        default_event: type | Mapping[str, type] | None = None,
        decoder: BodyDecoder | None = None,
        dedupe_ttl: float = 14 * 24 * 3600,
        timeout: float = DEFAULT_TIMEOUT,
        outage_limit: float = 900.0,
        ordered: bool = False,
        on_unknown: Literal["skip", "dead_letter"] = "skip",
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise ConfigurationError(f'an app needs a name, as in App("orders"), not {name!r}')
        if not isinstance(concurrency, int) or concurrency < 1:
            raise ConfigurationError(f"concurrency must be 1 or more, not {concurrency!r}")
        if not dedupe_ttl >= 1:
            raise ConfigurationError(f"dedupe_ttl must be 1 or more seconds, not {dedupe_ttl!r}")
        _check_reading(type_field, id_field, default_event, decoder)
        if on_unknown not in ("skip", "dead_letter"):
            raise ConfigurationError(f'on_unknown is "skip" or "dead_letter", not {on_unknown!r}')
        if not isinstance(ordered, bool):
            raise ConfigurationError(f"ordered must be True or False, not {ordered!r}")
        check_timeout(timeout)
        self.name = name
        self._own_policy = _policy_fields(max_retries, retry_delay)
        self._settings = Manifest(
            name=name,
            policy=RetryPolicy(
                outage_limit=outage_limit, max_postponements=max_postponements, **self._own_policy
            ),
            timeout=timeout,
            ordered=ordered,
            keeps_unknown=on_unknown == "dead_letter",
            concurrency=concurrency,
            dedupe_ttl=dedupe_ttl,
            type_field=type_field,
            id_field=id_field,
            default_event=dict(default_event)
            if isinstance(default_event, Mapping)
            else default_event,
            decoder=decoder,
        )
        self._handlers: dict[str, Handler] = {}  # jobs too
        self._ignored: set[str] = set()
        self._upcasts: dict[str, tuple[Upcast, ...]] = {}
        self._middleware: list[Function] = []
        self._dead_letter_hooks: list[Function] = []
        self._lifespan = None if lifespan is None else Lifespan(lifespan, self)
        self._lifespans = [self._lifespan] if self._lifespan else []
        self._manifest: Manifest | None = None

    def __repr__(self) -> str:
        return f"App({self.name!r})"

    @overload
    def handler(self, function: F, /) -> F: ...

    @overload
    def handler(
        self,
        /,
        *,
        name: str | None = None,
        timeout: float | None = None,
        dedupe: Dedupe = False,
        max_retries: int | None = None,
        retry_delay: float | None = None,
        concurrency: int | None = None,
        rate: str | None = None,
        batch: int | None = None,
        batch_wait: float = 0,
        lane: str | None = None,
        emits: Emits = None,
    ) -> Callable[[F], F]: ...

    def handler(
        self,
        function: F | None = None,
        /,
        *,
        name: str | None = None,
        timeout: float | None = None,
        dedupe: Dedupe = False,
        max_retries: int | None = None,
        retry_delay: float | None = None,
        concurrency: int | None = None,
        rate: str | None = None,
        batch: int | None = None,
        batch_wait: float = 0,
        lane: str | None = None,
        emits: Emits = None,
    ) -> F | Callable[[F], F]:
        """Subscribe a function to the events that its first parameter is annotated with."""
        scope = sys._getframe(1).f_locals

        def register(function: F) -> F:
            seconds = self._settings.timeout if timeout is None else timeout
            self._add(
                inspect_handler(
                    function,
                    name,
                    seconds,
                    dedupe,
                    scope,
                    policy=_policy_fields(max_retries, retry_delay),
                    concurrency=concurrency,
                    rate=rate,
                    batch=batch,
                    batch_wait=batch_wait,
                    lane=lane,
                    emits=emits,
                )
            )
            return function

        return register if function is None else register(function)

    def schedule(
        self,
        cron: str,
        *,
        timezone: str = "UTC",
        name: str | None = None,
        timeout: float | None = None,
        dedupe: Dedupe = False,
        emits: Emits = None,
    ) -> Callable[[F], F]:
        """Run a function of a `Tick` whenever the five-field `cron` is due in `timezone`."""
        from .schedules import Schedule  # Only apps with jobs pay for importing cronsim.

        schedule = Schedule(cron, timezone)
        scope = sys._getframe(1).f_locals

        def register(function: F) -> F:
            seconds = math.inf if timeout is None else timeout
            job = inspect_handler(function, name, seconds, dedupe, scope, emits=emits)
            if job.event_classes != (Tick,) or job.batch:
                raise ConfigurationError(f"job {job.name}: annotate its first parameter with Tick")
            self._add(replace(job, schedule=schedule))
            return function

        return register

    def middleware(self, function: M) -> M:
        """Wrap each handler call in `async def function(event, ctx, call_next)`."""
        if not accepts(function, 3) or not inspect.iscoroutinefunction(routine_of(function)):
            raise ConfigurationError(
                f"a middleware has the form `async def {name_of(function)}(event, ctx, call_next)`"
            )
        self._middleware.append(function)
        self._manifest = None
        return function

    def on_dead_letter(self, function: H) -> H:
        """Call this with each `DeadLetter` that the app writes, once it is confirmed."""
        if not accepts(function, 1):
            raise ConfigurationError(f"{name_of(function)} must take one DeadLetter")
        self._dead_letter_hooks.append(function)
        self._manifest = None
        return function

    def upcast(self, event_type: str | type) -> Callable[[U], U]:
        """Turn each stored `dict` of this type into today's, before it is validated."""
        if not isinstance(event_type, str) and not _names_a_type(event_type):
            raise ConfigurationError(
                'upcast takes the stored type, as in @app.upcast("OrderPlaced")'
            )
        name = event_type if isinstance(event_type, str) else type_name(event_type)

        def register(function: U) -> U:
            if inspect.iscoroutinefunction(function) or not accepts(function, 1):
                raise ConfigurationError(
                    f"an upcast of {name} must be a plain function of one dict"
                )
            self._add_upcasts(name, function)
            return function

        return register

    def ignore(self, *event_types: str | type) -> None:
        """Skip these types, rather than fail them, where no handler takes them."""
        for each in event_types:
            if not isinstance(each, str) and not _names_a_type(each):
                raise ConfigurationError(f"ignore takes type names or Event classes, not {each!r}")
            self._ignored.add(each if isinstance(each, str) else type_name(each))
            self._manifest = None

    def include(self, other: App) -> None:
        """Take on all that is registered with `other` now."""
        for handler in list(other._handlers.values()):
            policy = {**other._own_policy, **handler.policy}
            self._add(replace(_inside(other._middleware, handler), policy=policy))
        self._dead_letter_hooks += other._dead_letter_hooks
        for name, functions in other._upcasts.items():
            self._add_upcasts(name, *functions)
        self._ignored |= other._ignored
        self._manifest = None
        self._lifespans += [each for each in other._lifespans if each not in self._lifespans]

    async def dispatch(self, event: object, *, publisher: CanPublish | None = None) -> None:
        """Run every handler of `event` once; raise `HandlerDispatchError` if any failed."""
        await self._in_process.dispatch(carried(event), publisher)

    async def close(self) -> None:
        """Exit the lifespans that `dispatch` entered, rather than when the event loop ends."""
        await self._in_process.close()

    @cached_property
    def _in_process(self) -> InProcess:
        from ..hosts.in_process import InProcess  # It builds on this package, so it comes later.

        return InProcess(lambda: manifest_of(self))

    def _add_upcasts(self, name: str, *functions: Upcast) -> None:
        # Two included apps may share one, and it must not run twice.
        self._upcasts[name] = tuple(dict.fromkeys((*self._upcasts.get(name, ()), *functions)))
        self._manifest = None

    def _add(self, handler: Handler) -> None:
        if handler.name in self._handlers:
            raise ConfigurationError(
                f"two handlers are named {handler.name}: rename one, or pass name="
            )
        if Tick in handler.event_classes and not handler.schedule:
            raise ConfigurationError(f"{handler.name} takes a Tick: register it with @app.schedule")
        classes_of([*self._handlers.values(), handler], self._settings.default_events)
        with suppress(NameError, TypeError):  # The start reports a class that is not complete.
            for cls in handler.event_classes:
                refuse_unclear_bytes(cls)
        self._handlers[handler.name] = replace(handler, lifespan=handler.lifespan or self._lifespan)
        self._manifest = None


def manifest_of(app: App) -> Manifest:
    # Made on first use, when the subclasses of handled classes have all been defined.
    if app._manifest is None:
        wrapped = [_inside(app._middleware, each) for each in app._handlers.values()]
        handlers = tuple(each for each in wrapped if not each.schedule)
        app._manifest = replace(
            app._settings,
            policy=replace(
                app._settings.policy,
                of_handlers={it.name: it.policy for it in wrapped if it.policy},
            ),
            handlers=handlers,
            jobs={each.name: each for each in wrapped if each.schedule},
            routes=routes_of(handlers, app._settings.default_events),
            upcasts=dict(app._upcasts),
            ignored=frozenset(app._ignored),
            dead_letter_hooks=tuple(dict.fromkeys(app._dead_letter_hooks)),
            lifespans=tuple(app._lifespans),
        )
    return app._manifest


def _check_reading(type_field: object, id_field: object, default: object, decoder: object) -> None:
    for name, path in (("type_field", type_field), ("id_field", id_field)):
        if path is not None and not isinstance(path, str):
            raise ConfigurationError(f"{name} is a key, a dotted path or a header's name")
    by_source = default if isinstance(default, Mapping) else {"": default} if default else {}
    if not all(isinstance(name, str) and _names_a_type(cls) for name, cls in by_source.items()):
        raise ConfigurationError(
            "default_event must be an event class, or a mapping from sources' names to classes"
        )
    if decoder is not None and (
        not callable(decoder)
        or not accepts(decoder, 2)
        or inspect.iscoroutinefunction(routine_of(decoder))
    ):
        raise ConfigurationError("a decoder has the form `def decode(body, headers)`")


def _policy_fields(max_retries: int | None, retry_delay: float | None) -> dict[str, Any]:
    given = {"max_retries": max_retries, "retry_delay": retry_delay}
    return {name: value for name, value in given.items() if value is not None}


def _inside(middleware: list[Function], handler: Handler) -> Handler:
    return replace(handler, middleware=tuple(dict.fromkeys((*middleware, *handler.middleware))))


def _names_a_type(value: object) -> bool:
    return is_event_class(value) and value is not Event
