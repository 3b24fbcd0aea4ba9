"""Turn a delivery into typed events and the handlers that take them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from .encoding import encode
from .envelopes import Content, Fields, text_of, unwrap
from .errors import DeserializationError, NoHandlerError, PermanentError
from .events import Event, RawEvent, Tick, wire_field, wire_name
from .handlers import Handler
from .ids import DEFAULT_MARK
from .lenient import respell
from .limits import SAFE_BYTES, check_limits
from .messages import Delivery
from .routes import Route, Routes
from .text import describe, line
from .ticks import TickRequest, find_tick, job_of_schedule

_TICK = wire_name(Tick)
_AWS_SCHEDULE = "Scheduled Event"


class Work(msgspec.Struct, eq=False):
    """One event of a delivery, or the reason why there is none."""

    event_type: str
    event_id: str
    headers: Mapping[str, str]
    event: Event | None = None
    handlers: tuple[Handler, ...] = ()
    names: tuple[str, ...] = ()
    id_scope: str = ""
    error: PermanentError | None = None


class Decoder:
    def __init__(
        self,
        routes: Routes,
        type_field: str | None,
        id_field: str | None,
        default_event: type[Event] | None,
    ) -> None:
        self._routes = routes
        self._type_field = type_field
        self._id_field = id_field
        self._default = wire_name(default_event) if default_event else None
        self._is_standard = not type_field and not id_field

    def decode(self, delivery: Delivery) -> list[Work]:
        """Never raises: a message that cannot be decoded fails alone."""
        body = delivery.body
        if body and self._is_standard and not delivery.error:
            # Nearly every message is a bare, valid event with an id. All others take the long way.
            try:
                if len(body) > SAFE_BYTES:
                    check_limits(body)
                decode_known, routes = self._routes.shortcut or self._routes.build_shortcut()
                event = decode_known(body)
                event_id = event.event_id
                if event_id and DEFAULT_MARK not in event_id and event.occurred_at.tzinfo:
                    route, headers = routes[type(event)], delivery.headers
                    return [Work(route.name, event_id, headers, event, route.handlers, route.names)]
            except Exception:  # noqa: S110
                pass
        return self._decode_any(delivery)

    def _decode_any(self, delivery: Delivery) -> list[Work]:
        headers = delivery.headers
        fallback_id = delivery.fallback_id
        blank = Work(headers.get("event_type", ""), fallback_id, headers)
        try:
            if delivery.event:
                return [self._adopt(delivery.event, headers)]
            if delivery.error:
                raise DeserializationError(delivery.error)
            if delivery.body is None:
                blank.event_type = "(tombstone)"
                return [blank]
            return [self._read(each, fallback_id) for each in unwrap(delivery.body, headers)]
        except Exception as error:
            blank.error = _undecodable(error)
            return [blank]

    def _adopt(self, event: Event, headers: Mapping[str, str]) -> Work:
        if isinstance(event, Tick):
            return self._tick(event.job, event.scheduled_at, Content(b"", headers))
        route = self._routes.by_name().get(event.event_type)
        if route and not isinstance(event, route.cls):
            # Another program's class for the same wire name.
            return self._read(unwrap(encode(event).body, headers)[0], event.event_id)
        work = Work(event.event_type, event.event_id, headers, event)
        return self._assign(work, self._routes.handlers_of(type(event)))

    def _read(self, content: Content, fallback_id: str) -> Work:
        routes = self._routes.by_name()
        headers = content.headers
        if content.is_test:
            return Work(content.type or "", fallback_id, headers)
        # The app may have a class of its own for S3's types on EventBridge.
        if content.event and content.type not in routes:
            return self._adopt(content.event, headers)
        fields = content.fields or {}
        event_type = self._type_of(content, fields)
        route = routes.get(event_type)
        own_id = text_of(
            fields,
            self._id_field,
            wire_field(route.cls, "event_id") if route else None,
            "event_id",
            "eventId",
        )
        event_id = own_id or content.id or headers.get("event_id") or fallback_id
        work = Work(event_type, event_id, headers, id_scope="" if own_id else content.id_scope)
        try:
            if not event_type:
                raise DeserializationError(content.problem or self._no_type_hint(content))
            if event_type == _TICK:
                asked = msgspec.json.decode(content.body, type=TickRequest, strict=False)
                return self._tick(asked.job, asked.scheduled_at, content)
            if event_type == _AWS_SCHEDULE and self._routes.jobs and not route:
                # With no Input, a rule or schedule tells only its own name and the time.
                instant = _time(content.time).replace(second=0, microsecond=0)
                job = job_of_schedule(self._routes.jobs, content.resource, instant)
                return self._tick(job, instant, content)
            self._assign(work, route.handlers if route else self._routes.handlers_of(RawEvent))
            if work.handlers:
                if content.problem:
                    raise DeserializationError(content.problem)
                work.event = _typed(route, content, event_id) if route else _raw(content, work)
        except Exception as error:
            work.error = _undecodable(error)
        return work

    def _type_of(self, content: Content, fields: Fields) -> str:
        renamed = (r.cls.__struct_config__.tag_field for r in self._routes.by_name().values())
        return (
            text_of(fields, self._type_field, "event_type", "eventType")
            or text_of(fields, *renamed)
            or content.headers.get("event_type")
            or content.type
            or self._default
            or ""
        )

    def _no_type_hint(self, content: Content) -> str:
        if content.fields is None:
            return "the body is JSON, but not an object"
        return (
            f"the message names no type: add `{self._type_field or 'event_type'}` to its body, "
            "or set type_field= or default_event= on the App"
        )

    def _assign(self, work: Work, handlers: tuple[Handler, ...]) -> Work:
        work.handlers = handlers
        work.names = tuple(handler.name for handler in handlers)
        if not handlers and work.event_type not in self._routes.ignored:
            name = line(work.event_type)
            work.error = NoHandlerError(
                f"no handler for {name}: add one, or call app.ignore({name!r})"
            )
        return work

    def _tick(self, job: str, instant: datetime | None, content: Content) -> Work:
        handler, tick = find_tick(self._routes.jobs, job, instant, _time(content.time))
        return self._assign(Work(_TICK, tick.event_id, content.headers, tick), (handler,))


def _typed(route: Route, content: Content, event_id: str) -> Event:
    cls = route.cls
    if content.fields is None:
        raise DeserializationError(f"{wire_name(cls)} needs a JSON object as its body")
    fields: dict[str, Any] = {
        **content.fields,
        str(cls.__struct_config__.tag_field): wire_name(cls),
        wire_field(cls, "event_id"): event_id,
    }
    time_field = wire_field(cls, "occurred_at")
    if bytes(fields.get(time_field, b"null")) == b"null":
        fields[time_field] = _time(content.time)
    body = msgspec.json.encode(fields)
    try:
        event: Event = route.decode(body)
    except msgspec.ValidationError:
        event = route.decode(respell(body, cls))
    if not event.occurred_at.tzinfo:
        force_setattr(event, "occurred_at", event.occurred_at.replace(tzinfo=UTC))
    return event


def _raw(content: Content, work: Work) -> RawEvent:
    return RawEvent(
        event_type=work.event_type,
        event_id=work.event_id,
        occurred_at=_time(
            text_of(content.fields or {}, "occurred_at", "occurredAt") or content.time
        ),
        data=msgspec.json.decode(content.body),
    )


def _time(text: str | None) -> datetime:
    """The time that the sender gave, if it reads as one, else now."""
    if text:
        with suppress(ValueError):
            spelled = respell(msgspec.json.encode(text), datetime)
            moment = msgspec.json.decode(spelled, type=datetime, strict=False)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return datetime.now(UTC)


def _undecodable(error: Exception) -> PermanentError:
    if isinstance(error, DeserializationError | NoHandlerError):
        return error
    # msgspec raises more than its own errors, and so may a class's `__post_init__`.
    is_plain = isinstance(error, msgspec.MsgspecError)
    return DeserializationError(line(str(error), 500) if is_plain else describe(error))
