"""Spans and metrics through opentelemetry-api, which is imported only once it is configured."""

from __future__ import annotations

import contextvars
import functools
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from ..app.errors import HandlerDispatchError
from ..app.handlers import Handler
from ..app.models import own_object
from ..app.text import clip, describe
from ..codec.decoding import Decoded
from .values import HandlerResult, Outcome, Readings, Source, Verdict

log = logging.getLogger("eventsource_fn")

Attributes = dict[str, str | int | bool]

# The bounds of the histograms' buckets, in seconds.
DURATIONS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 30, 300)
AGES = (0.01, 0.1, 1, 5, 30, 120, 600, 3600, 21_600, 86_400)


def current() -> Telemetry | None:
    """None until the process has a tracer or meter provider."""
    # Whoever set a provider has imported the API, unless a variable names the provider.
    if "opentelemetry.context" not in sys.modules and not _IS_NAMED_BY_VARIABLE:
        return None
    from opentelemetry import metrics, trace

    with _harmless():
        providers = trace.get_tracer_provider(), metrics.get_meter_provider()
        if not all(type(p).__module__.startswith(_API_MODULES) for p in providers):
            return _telemetry(*providers)
    return None


# False in the handlers of an intake that has no telemetry: asking again would slow each emit.
is_wanted = ContextVar("eventsource_fn_wants_telemetry", default=True)

_IS_NAMED_BY_VARIABLE = any(f"OTEL_PYTHON_{k}_PROVIDER" in os.environ for k in ("TRACER", "METER"))
_API_MODULES = ("opentelemetry.trace", "opentelemetry.metrics")  # home of the stand-in providers


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("telemetry failed: %s", describe(error))


class Span:
    """Current while it is entered. Whatever the SDK raises stops here."""

    def __init__(
        self,
        tracer: Any,
        name: str,
        kind: str,
        attributes: Attributes,
        parent: Mapping[str, str] | None = None,
    ) -> None:
        from opentelemetry import context, propagate, trace

        self._stack = ExitStack()
        self._span: Any = trace.INVALID_SPAN
        with _harmless():
            if parent:
                token = context.attach(propagate.extract(parent, context.get_current()))
                self._stack.callback(context.detach, token)
            name = f"eventsource.event_bus.{name}"
            self._span = self._stack.enter_context(
                tracer.start_as_current_span(name, kind=trace.SpanKind[kind], attributes=attributes)
            )

    def __enter__(self) -> Span:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.fail(error)
        with _harmless():
            self._stack.close()

    def set(self, name: str, value: str | bool) -> None:
        with _harmless():
            self._span.set_attribute(name, value)

    def fail(self, error: BaseException, with_traceback: bool = True) -> None:
        from opentelemetry.trace import StatusCode

        with _harmless():
            self._span.set_attribute("error.type", type(error).__name__)
            self._span.set_status(StatusCode.ERROR, describe(error))
            if with_traceback:
                self._span.record_exception(error)


class _Service(Protocol):
    def readings(self) -> Readings | None: ...


_Values = Callable[[Readings], list[tuple[int, Attributes]]]
_GAUGES: tuple[tuple[str, str, _Values], ...] = (
    ("eventsource.event_bus.in_hand", "{message}", lambda it: [(it.in_hand, {})]),
    (
        "eventsource.event_bus.backlog",
        "{message}",
        lambda it: [] if it.backlog is None else [(it.backlog, {})],
    ),
    (
        "eventsource.handler.down",
        "{handler}",
        lambda it: [(int(down), {"eventsource.handler.name": n}) for n, down in it.down.items()],
    ),
)


class Telemetry:
    def __init__(self, tracers: Any, meters: Any) -> None:
        self._providers = tracers, meters
        self.tracer = tracers.get_tracer("eventsource_fn")
        meter = meters.get_meter("eventsource_fn")
        self._outcomes = meter.create_counter("eventsource.event_bus.outcomes", "{attempt}")
        self._dead = meter.create_counter("eventsource.event_bus.dead_letters", "{message}")
        self.duration = meter.create_histogram(
            "eventsource.handler.duration", "s", explicit_bucket_boundaries_advisory=DURATIONS
        )
        self.age = meter.create_histogram(
            "eventsource.event.age", "s", explicit_bucket_boundaries_advisory=AGES
        )
        self.services: WeakSet[_Service] = WeakSet()
        for name, unit, values_of in _GAUGES:
            meter.create_observable_gauge(name, [functools.partial(self._observe, values_of)], unit)

    def _observe(self, values_of: _Values, options: object) -> Iterator[Any]:
        from opentelemetry.metrics import Observation

        for readings in filter(None, [each.readings() for each in list(self.services)]):
            for value, labels in values_of(readings):
                yield Observation(value, {"eventsource.app": readings.app, **labels})

    def count(self, source: Source, verdict: Verdict, event_type: str) -> None:
        labels = {"messaging.system": source.system, "eventsource.event.type": event_type}
        with _harmless():
            self._outcomes.add(1, {**labels, "eventsource.outcome": verdict.outcome.value})
            if verdict.cause and verdict.outcome is Outcome.DEAD_LETTERED:
                self._dead.add(1, {**labels, "error.type": verdict.cause.error_type})

    @contextmanager
    def publish(self, system: str, name: str, events: list[Any]) -> Iterator[dict[str, str]]:
        from opentelemetry import propagate

        attributes = _messaging(system, name, "send") | {"eventsource.event.count": len(events)}
        if len(events) == 1:
            attributes |= _event(Decoded(events[0].event_type, events[0].event_id, {}, events[0]))
        else:
            attributes["messaging.batch.message_count"] = len(events)
        with Span(self.tracer, "publish", "PRODUCER", attributes):
            headers: dict[str, str] = {}
            with _harmless():
                propagate.inject(headers)
            yield headers

    def flush(self, seconds: float) -> None:
        """Blocks, and for longer than `seconds` if an exporter ignores its timeout."""
        for provider in self._providers:
            with _harmless():
                if hasattr(provider, "force_flush"):
                    provider.force_flush(int(seconds * 1000))


class _Call(Protocol):
    handler: Handler
    decoded: Decoded
    started: float

    @property
    def age(self) -> float: ...


C = TypeVar("C", bound=_Call)


class Trace:
    """The spans of one attempt. They are current in `context`, which handlers get copies of."""

    def __init__(
        self,
        telemetry: Telemetry,
        parent: contextvars.Context,
        source: Source,
        decoded: Decoded,
        message_id: str,
        attempt: int,
    ) -> None:
        self._telemetry = telemetry
        self.context = parent.copy()
        attributes = _messaging(source.system, source.name, "process") | _event(decoded)
        attributes |= {"messaging.message.id": message_id, "eventsource.attempt": attempt}
        self._spans = [self._start("consume", "CONSUMER", attributes, decoded.headers)]

    def dispatch(self, decoded: Decoded) -> contextvars.Context:
        self._end_all_but(1)
        attributes = _event(decoded) | {"eventsource.handler.count": len(decoded.handlers)}
        self._spans.append(self._start("dispatch", "INTERNAL", attributes))
        return self.context

    async def handle(
        self, call: C, invoke: Callable[[C], Awaitable[HandlerResult]]
    ) -> HandlerResult:
        labels: Attributes = {"eventsource.handler.name": call.handler.name}
        attributes = _event(call.decoded) | labels
        with Span(self._telemetry.tracer, "handle", "INTERNAL", attributes) as span:
            result = await invoke(call)
            labels["eventsource.handler.success"] = success = result.error is None
            span.set("eventsource.handler.success", success)
            if result.error is not None:
                span.fail(result.error)
        with _harmless():
            self._telemetry.duration.record(time.monotonic() - call.started, labels)
            self._telemetry.age.record(call.age, {"eventsource.handler.name": call.handler.name})
        return result

    def end(self, verdict: Verdict | None) -> None:
        if verdict:
            self._spans[0].set("eventsource.outcome", verdict.outcome.value)
            if verdict.failures:
                self._spans[0].fail(HandlerDispatchError(verdict.failures), with_traceback=False)
        self._end_all_but(0)

    def _start(self, *arguments: Any) -> Span:
        return self.context.run(Span, self._telemetry.tracer, *arguments)

    def _end_all_but(self, count: int) -> None:
        while len(self._spans) > count:
            self.context.run(self._spans.pop().__exit__, None, None, None)


_telemetry = functools.lru_cache(maxsize=1)(Telemetry)


def publishing(system: str, name: str, events: list[Any]) -> AbstractContextManager[dict[str, str]]:
    """The publish span. Yields the headers that carry it to consumers."""
    telemetry = current() if is_wanted.get() else None
    return telemetry.publish(system, name, events) if telemetry else nullcontext({})


def _messaging(system: str, name: str, operation: str) -> Attributes:
    return {
        "messaging.system": system,
        "messaging.destination.name": name,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
    }


def _event(decoded: Decoded) -> Attributes:
    attributes: Attributes = {
        "eventsource.event.type": clip(decoded.event_type, 200),
        "eventsource.event.id": clip(decoded.event_id, 200),
    }
    for field in ("id", "type"):
        if value := getattr(own_object(decoded.event), f"aggregate_{field}", None):
            attributes[f"eventsource.aggregate.{field}"] = clip(str(value), 200)
    return attributes
