"""Turn a message's bytes into typed events and the handlers that take them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec

from ..app.errors import DeserializationError, NoHandlerError, PermanentError
from ..app.events import Event, RawEvent, Tick, wire_name
from ..app.handlers import Handler
from ..app.manifest import Manifest
from ..app.models import Carried, type_name
from ..app.routes import handlers_of
from ..app.text import describe, one_line
from .encoding import Message, encode, wrap
from .envelopes import Content, Fields, text_of, unwrap
from .lenient import respell
from .limits import SAFE_BYTES, check_limits
from .structs import StructAdapter, union_decoder
from .ticks import TickRequest, find_tick, job_of_schedule

if TYPE_CHECKING:
    from .models import ModelAdapter

_TICK = wire_name(Tick)
_AWS_SCHEDULE = "Scheduled Event"


class Decoded(msgspec.Struct, eq=False):
    """One event of a message, or the reason why there is none."""

    event_type: str
    event_id: str
    headers: Mapping[str, str]
    event: Event | None = None
    handlers: tuple[Handler, ...] = ()
    id_scope: str = ""
    error: Exception | None = None
    is_unhandled: bool = False  # its type has no handler in this app, ignored or not
    parts: tuple[Decoded, ...] = ()  # if it stands for a batch

    def argument_for(self, handler: Handler) -> Any:
        if handler.batch:
            return [part.event_for(handler) for part in self.parts or [self]]
        return self.event_for(handler)

    def event_for(self, handler: Handler) -> Any:
        event = self.event
        if not isinstance(event, Carried):
            return event
        if not isinstance(event.model, handler.event_classes):  # It takes any `Event`.
            return _raw(unwrap(encode(event).body, {})[0], self)
        # A user's class need not be frozen, handlers run at once, and a batch may run again.
        is_shared = len(self.handlers) > 1 or handler.batch
        return event.copy_of_model() if is_shared else event.model


class Decoder:
    """Its methods never raise: what cannot be decoded has an `error`."""

    def __init__(self, manifest: Manifest) -> None:
        self._app = manifest
        self._routes = manifest.routes
        self._adapters = {name: _adapter_of(it.cls) for name, it in self._routes.items()}
        self._wildcards = handlers_of(RawEvent, manifest.handlers)
        self._spellings = {_letters(n): n for n, route in self._routes.items() if route.handlers}
        is_standard = not manifest.type_field and not manifest.id_field
        self._upcasts = manifest.upcasts
        self._bare = {
            route.cls: route
            for name, route in self._routes.items()
            if route.handlers
            and is_standard
            and issubclass(route.cls, Event)
            and name not in self._upcasts
        }
        self._decode_bare = union_decoder(self._bare)

    def decode_bare(self, body: bytes, headers: Mapping[str, str]) -> Decoded | None:
        """The quick way for nearly every message: a valid event with an id, and no envelope."""
        try:
            if len(body) > SAFE_BYTES:
                check_limits(body)
            event = self._decode_bare(body)
            # An id that is not in the body is a random default, which a redelivery would change.
            if event.event_id and event.event_id.encode() in body and event.occurred_at.tzinfo:
                route = self._bare[type(event)]
                return Decoded(route.name, event.event_id, headers, event, route.handlers)
        except Exception:
            return None  # `decode` finds the same fault, and explains it.
        return None

    def decode(self, body: bytes, headers: Mapping[str, str], fallback_id: str) -> list[Decoded]:
        try:
            return [self._read(each, fallback_id) for each in unwrap(body, headers)]
        except Exception as error:
            event_type = headers.get("event_type", "")
            return [Decoded(event_type, fallback_id, headers, error=_undecodable(error))]

    def adopt(self, event: Event, headers: Mapping[str, str]) -> Decoded:
        """For an event that is an object already."""
        decoded = Decoded(event.event_type, event.event_id, headers, event)
        route = self._routes.get(event.event_type)
        try:
            if isinstance(event, Tick):
                return self._tick(event.job, event.scheduled_at, Content(b"", headers))
            # Another program's class for the same wire name, or one of the past.
            is_foreign = (
                not isinstance(event, route.cls) if route else event.event_type in self._upcasts
            )
            if is_foreign or isinstance(event, Carried):  # Its sender may change it later.
                return self._read(unwrap(encode(event).body, headers)[0], event.event_id)
        except Exception as error:
            decoded.error = _undecodable(error)
            return decoded
        return self._assign(decoded, handlers_of(type(event), self._app.handlers))

    def _read(self, content: Content, fallback_id: str) -> Decoded:
        headers = content.headers
        if content.is_test:
            return Decoded(content.type or "", fallback_id, headers)
        # The app may have a class of its own for S3's types on EventBridge.
        if content.event and content.type not in self._routes:
            return self.adopt(content.event, headers)
        fields = content.fields or {}
        event_type = self._type_of(content, fields)
        adapter = self._adapters.get(event_type)
        renamed = adapter.id_field if adapter else None
        own_id = text_of(fields, self._app.id_field, renamed, "event_id", "eventId")
        event_id = own_id or content.id or headers.get("event_id") or fallback_id
        decoded = Decoded(
            event_type, event_id, headers, id_scope="" if own_id else content.id_scope
        )
        try:
            if tick := self._tick_in(content, event_type):
                return tick
            if not event_type:
                raise DeserializationError(content.problem or self._no_type_hint(content))
            if event_type in self._upcasts:
                content = self._upcast(content, decoded)
            else:
                self._assign(decoded, self._handlers_of(event_type))
            if decoded.handlers:
                decoded.event = self._build(content, decoded)
                decoded.event_id = (
                    str(decoded.event.event_id) if isinstance(decoded.event, Carried) else event_id
                )
        except Exception as error:
            decoded.error = _undecodable(error)
        return decoded

    def _handlers_of(self, event_type: str) -> tuple[Handler, ...]:
        return route.handlers if (route := self._routes.get(event_type)) else self._wildcards

    def _upcast(self, content: Content, decoded: Decoded) -> Content:
        from .upcasting import Upcaster  # Only apps with upcasts pay for importing it.

        own_fields = (self._app.type_field, *(it.type_field for it in self._adapters.values()))
        upcaster = Upcaster(self._upcasts, filter(None, (*own_fields, "event_type", "eventType")))
        stored = decoded.event_type
        decoded.event_type, content = upcaster.apply(stored, content)
        decoded.handlers = self._handlers_of(decoded.event_type)
        # The app has claimed the stored type, so this is no other app's event, to be skipped.
        if not decoded.handlers and decoded.event_type not in self._app.ignored:
            raise DeserializationError(
                f"the upcast of {stored} gave {one_line(decoded.event_type)}, which has no handler"
            )
        return content

    def _build(self, content: Content, decoded: Decoded) -> Event:
        if content.problem:
            raise DeserializationError(content.problem)
        if (adapter := self._adapters.get(decoded.event_type)) is None:
            return _raw(content, decoded)
        if content.fields is None:
            raise DeserializationError(f"{decoded.event_type} needs a JSON object as its body")
        return adapter.build(content.fields, decoded.event_id, lambda: _sent_at(content))

    def _type_of(self, content: Content, fields: Fields) -> str:
        default = self._app.default_event
        return (
            text_of(fields, self._app.type_field, "event_type", "eventType")
            or text_of(fields, *(adapter.type_field for adapter in self._adapters.values()))
            or content.headers.get("event_type")
            or content.type
            or (type_name(default) if default else "")
        )

    def _no_type_hint(self, content: Content) -> str:
        if content.fields is None:
            return "the body is JSON, but not an object"
        return (
            f"the message names no type: add `{self._app.type_field or 'event_type'}` to its "
            "body, or set type_field= or default_event= on the App"
        )

    def _assign(self, decoded: Decoded, handlers: tuple[Handler, ...]) -> Decoded:
        decoded.handlers, decoded.is_unhandled = handlers, not handlers
        if not handlers and decoded.event_type not in self._app.ignored:
            name = one_line(decoded.event_type)
            handled = self._spellings.get(_letters(decoded.event_type))
            problem = f", which differs from {handled} only in spelling: mend the producer"
            decoded.error = error = NoHandlerError(
                f"no handler for {name}{problem if handled else ': add one'}, "
                f"or call app.ignore({name!r})"
            )
            error.is_near_miss = handled is not None
        return decoded

    def _tick_in(self, content: Content, event_type: str) -> Decoded | None:
        jobs, headers = self._app.jobs, content.headers
        # Cloud Scheduler sends its own name and the time as headers.
        is_google = headers.get("x-cloudscheduler", "").lower() == "true"
        sent = headers.get("x-cloudscheduler-scheduletime") if is_google else None
        if event_type == _TICK:
            asked = msgspec.json.decode(content.body, type=TickRequest, strict=False)
            return self._tick(asked.job, _minute(sent) if sent else asked.scheduled_at, content)
        # With no input, a scheduler tells only the schedule's name and the time.
        if is_google and content.body.strip() in (b"", b"{}"):
            job = job_of_schedule(jobs, headers.get("x-cloudscheduler-jobname", ""), _minute(sent))
            return self._tick(job, _minute(sent) if sent else None, content)
        if event_type == _AWS_SCHEDULE and jobs and event_type not in self._routes:
            instant = _minute(content.time)
            return self._tick(job_of_schedule(jobs, content.resource, instant), instant, content)
        return None

    def _tick(self, job: str, instant: datetime | None, content: Content) -> Decoded:
        handler, tick = find_tick(self._app.jobs, job, instant, _time(content.time))
        return Decoded(_TICK, tick.event_id, content.headers, tick, (handler,))


def messages_of(bodies: Iterable[bytes], app: Manifest, with_keys: bool) -> Iterator[Message]:
    """Bodies as they stand; `with_keys`, under the key that `Publisher` would give each event."""
    decoder = Decoder(app)
    for message in map(wrap, bodies):
        event = decoder.decode(message.body, message.headers, "")[0].event if with_keys else None
        try:
            key = event.ordering_key if event else None
        except Exception:
            key = None  # The engine reports this when the message is delivered.
        yield message if key is None else Message(message.body, message.headers, str(key))


def _adapter_of(cls: type) -> StructAdapter | ModelAdapter:
    if issubclass(cls, Event):
        return StructAdapter(cls)
    from .models import adapter_of

    return adapter_of(cls)


def _letters(event_type: str) -> str:
    return "".join(filter(str.isalnum, event_type[:1000].casefold()))


def _raw(content: Content, decoded: Decoded) -> RawEvent:
    return RawEvent(
        event_type=decoded.event_type,
        event_id=decoded.event_id,
        occurred_at=_sent_at(content),
        data=msgspec.json.decode(content.body),
    )


def _sent_at(content: Content) -> datetime:
    return _time(text_of(content.fields or {}, "occurred_at", "occurredAt") or content.time)


def _time(text: str | None) -> datetime:
    """The time that the sender gave, if it reads as one, else now."""
    if text:
        with suppress(ValueError):
            spelled = respell(msgspec.json.encode(text), datetime)
            moment = msgspec.json.decode(spelled, type=datetime, strict=False)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return datetime.now(UTC)


def _minute(text: str | None) -> datetime:
    return _time(text).replace(second=0, microsecond=0)


def _undecodable(error: Exception) -> PermanentError:
    # Without its traceback, which would keep the parsed body alive.
    if isinstance(error, DeserializationError | NoHandlerError):
        return type(error)(*error.args)
    # msgspec raises more than its own errors, and so may a class's `__post_init__`.
    is_plain = isinstance(error, msgspec.MsgspecError)
    return DeserializationError(one_line(str(error), 500) if is_plain else describe(error))
