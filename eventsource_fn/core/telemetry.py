"""Spans and metrics through opentelemetry-api, which is imported only once it is configured."""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from .decoding import Work
from .errors import HandlerDispatchError
from .messages import Outcome, Source, Verdict
from .text import clip, describe

log = logging.getLogger("eventsource_fn")

Attributes = dict[str, str | int | bool]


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


class Telemetry:
    def __init__(self, tracers: Any, meters: Any) -> None:
        self._providers = tracers, meters
        self._tracer = tracers.get_tracer("eventsource_fn")
        meter = meters.get_meter("eventsource_fn")
        self._outcomes = meter.create_counter("eventsource.event_bus.outcomes", "{attempt}")
        self._dead = meter.create_counter("eventsource.event_bus.dead_letters", "{message}")
        self._duration = meter.create_histogram(
            "eventsource.handler.duration",
            "s",
            explicit_bucket_boundaries_advisory=[0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 30, 300],
        )

    def consume(self, source: Source, work: Work, message_id: str, attempt: int) -> Span:
        attributes = _messaging(source.system, source.name, "process") | _event(work)
        attributes |= {"messaging.message.id": message_id, "eventsource.attempt": attempt}
        return Span(self._tracer, "consume", "CONSUMER", attributes, work.headers)

    def dispatch(self, work: Work) -> Span:
        attributes = _event(work) | {"eventsource.handler.count": len(work.handlers)}
        return Span(self._tracer, "dispatch", "INTERNAL", attributes)

    def handle(self, work: Work, name: str) -> Span:
        attributes = _event(work) | {"eventsource.handler.name": name}
        return Span(self._tracer, "handle", "INTERNAL", attributes)

    def handled(self, span: Span, name: str, started: float, error: Exception | None) -> None:
        span.set("eventsource.handler.success", error is None)
        if error is not None:
            span.fail(error)
        with _harmless():
            labels = {"eventsource.handler.name": name, "eventsource.handler.success": not error}
            self._duration.record(time.monotonic() - started, labels)

    def count(self, source: Source, verdict: Verdict, span: Span | None) -> None:
        if span:
            span.set("eventsource.outcome", verdict.outcome.value)
            if verdict.failures:
                span.fail(HandlerDispatchError(verdict.failures), with_traceback=False)
        labels = {
            "messaging.system": source.system,
            "eventsource.event.type": clip(verdict.event_type, 200),
        }
        with _harmless():
            self._outcomes.add(1, {**labels, "eventsource.outcome": verdict.outcome.value})
            if verdict.cause and verdict.outcome is Outcome.DEAD_LETTERED:
                self._dead.add(1, {**labels, "error.type": verdict.cause.error_type})

    @contextmanager
    def publish(self, system: str, name: str, events: list[Any]) -> Iterator[dict[str, str]]:
        from opentelemetry import propagate

        attributes = _messaging(system, name, "send") | {"eventsource.event.count": len(events)}
        if len(events) == 1:
            attributes |= _event(Work(events[0].event_type, events[0].event_id, {}, events[0]))
        else:
            attributes["messaging.batch.message_count"] = len(events)
        with Span(self._tracer, "publish", "PRODUCER", attributes):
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


_telemetry = functools.lru_cache(maxsize=1)(Telemetry)


def publishing(system: str, name: str, events: list[Any]) -> AbstractContextManager[dict[str, str]]:
    """The publish span. Yields the headers that carry it to consumers."""
    telemetry = current()
    return telemetry.publish(system, name, events) if telemetry else nullcontext({})


def _messaging(system: str, name: str, operation: str) -> Attributes:
    return {
        "messaging.system": system,
        "messaging.destination.name": name,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
    }


def _event(work: Work) -> Attributes:
    attributes: Attributes = {
        "eventsource.event.type": clip(work.event_type, 200),
        "eventsource.event.id": clip(work.event_id, 200),
    }
    for field in ("id", "type"):
        if value := getattr(work.event, f"aggregate_{field}", None):
            attributes[f"eventsource.aggregate.{field}"] = clip(str(value), 200)
    return attributes
