"""The app: its handlers, its jobs and its settings."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from msgspec.structs import replace

from .clock import Clock
from .decoding import Decoder
from .dedupe import DedupeStore
from .dispatch import Dispatcher
from .engine import Engine
from .errors import ConfigurationError
from .events import Event, Tick, wire_name
from .handlers import Dedupe, Handler, inspect_handler
from .lifespan import Lifespan
from .memory import InProcess
from .policy import RetryPolicy
from .routes import Routes

if TYPE_CHECKING:
    from .schedules import Schedule

F = TypeVar("F", bound=Callable[..., Any])

FROM_LIFESPAN: Any = object()


class CanPublish(Protocol):
    async def publish(self, *events: Event) -> None: ...


class App:
    """A named set of handlers. The name is the default consumer group."""

    def __init__(
        self,
        name: str,
        *,
        max_retries: int = 3,
        retry_delay: float = 1.0,
        concurrency: int = 32,
        lifespan: Any = None,
        type_field: str | None = None,
        id_field: str | None = None,
        default_event: type[Event] | None = None,
        dedupe_ttl: float = 14 * 24 * 3600,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise ConfigurationError(f'an app needs a name, as in App("orders"), not {name!r}')
        if not isinstance(concurrency, int) or concurrency < 1:
            raise ConfigurationError(f"concurrency must be 1 or more, not {concurrency!r}")
        if not dedupe_ttl >= 1:
            raise ConfigurationError(f"dedupe_ttl must be 1 or more seconds, not {dedupe_ttl!r}")
        if default_event is not None and not _is_event_class(default_event):
            raise ConfigurationError("default_event must be a subclass of Event")
        self.name = name
        self.policy = RetryPolicy(max_retries, retry_delay)
        self.concurrency = concurrency
        self.dedupe_ttl = dedupe_ttl
        self.routes = Routes(default_event)
        self.decoder = Decoder(self.routes, type_field, id_field, default_event)
        self.in_process = InProcess(self)
        self._lifespan = None if lifespan is None else Lifespan(lifespan, self)
        self._lifespans = [self._lifespan] if self._lifespan else []

    def __repr__(self) -> str:
        return f"App({self.name!r})"

    @overload
    def handler(self, function: F, /) -> F: ...

    @overload
    def handler(
        self, /, *, name: str | None = None, timeout: float | None = None, dedupe: Dedupe = False
    ) -> Callable[[F], F]: ...

    def handler(
        self,
        function: F | None = None,
        /,
        *,
        name: str | None = None,
        timeout: float | None = None,
        dedupe: Dedupe = False,
    ) -> F | Callable[[F], F]:
        """Subscribe a function to the events that its first parameter is annotated with."""
        scope = sys._getframe(1).f_locals

        def register(function: F) -> F:
            self._add(inspect_handler(function, name, timeout, dedupe, scope))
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
    ) -> Callable[[F], F]:
        """Run a function of a `Tick` whenever the five-field `cron` is due in `timezone`."""
        from .schedules import Schedule  # Only apps with jobs pay for importing cronsim.

        schedule = Schedule(cron, timezone)
        scope = sys._getframe(1).f_locals

        def register(function: F) -> F:
            job = inspect_handler(function, name, timeout, dedupe, scope)
            if job.event_classes != (Tick,):
                raise ConfigurationError(f"job {job.name}: annotate its first parameter with Tick")
            self._add(replace(job, schedule=schedule))
            return function

        return register

    def ignore(self, *event_types: str | type[Event]) -> None:
        """Skip these types, rather than fail them, where no handler takes them."""
        for each in event_types:
            if not isinstance(each, str) and not _is_event_class(each):
                raise ConfigurationError(f"ignore takes type names or Event classes, not {each!r}")
            self.routes.ignored.add(each if isinstance(each, str) else wire_name(each))

    def include(self, other: App) -> None:
        """Take on the handlers, jobs and ignored types that `other` has now."""
        for handler in [*other.routes.handlers.values(), *other.routes.jobs.values()]:
            self._add(handler)
        self.routes.ignored |= other.routes.ignored
        self._lifespans += [each for each in other._lifespans if each not in self._lifespans]

    async def dispatch(self, event: Event, *, publisher: CanPublish | None = None) -> None:
        """Run every handler of `event` once; raise `HandlerDispatchError` if any failed."""
        await self.in_process.dispatch(event, publisher.publish if publisher else None)

    @property
    def schedules(self) -> Mapping[str, Schedule]:
        return {name: job.schedule for name, job in self.routes.jobs.items() if job.schedule}

    @property
    def dedupe_handlers(self) -> list[str]:
        everything = [*self.routes.handlers.values(), *self.routes.jobs.values()]
        return [handler.name for handler in everything if handler.dedupe]

    async def start(
        self,
        *,
        store: DedupeStore | None,
        concurrency: int | None = None,
        clock: Clock | None = None,
        state: Any = FROM_LIFESPAN,
    ) -> Engine:
        """For runners and shims: enter the lifespans, unless given `state`, and make an engine."""
        self.routes.by_name()
        states: dict[Lifespan | None, Any]
        if state is FROM_LIFESPAN:
            states = {each: await each.state() for each in self._lifespans}
        else:
            states = dict.fromkeys([None, *self._lifespans], state)
        dispatcher = Dispatcher(self.name, states, store, self.dedupe_ttl)
        return Engine(self.decoder, dispatcher, concurrency or self.concurrency, clock or Clock())

    async def close(self) -> None:
        """Exit the lifespans now, rather than when the event loop ends."""
        self.in_process.reset()
        for lifespan in reversed(self._lifespans):
            await lifespan.close()

    def _add(self, handler: Handler) -> None:
        self.routes.add(replace(handler, lifespan=handler.lifespan or self._lifespan))
        self.in_process.reset()


def _is_event_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Event) and value is not Event
