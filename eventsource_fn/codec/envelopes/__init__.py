"""Take events out of other producers' envelopes, however these are nested.

To add one, write a module with `contents(outer, fields)` and give it a row below. It returns what
is inside, or None if on a closer look this is no such envelope.
"""

from __future__ import annotations

import codecs
import functools
import importlib
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ...app.errors import DeserializationError
from ...app.text import one_line
from ..content import Content, Fields, decode_fields
from ..limits import MAX_BYTES, check_depth, check_size
from .cloudevents import with_headers

Opener = Callable[[Content, Fields], list[Content] | None]
Convert = Callable[[Content], bytes | None]  # the app's `decoder=`; None leaves the body as it is

KPL_MARK = b"\xf3\x89\x9a\xc2"
_MAX_ENVELOPES = 8


class _Envelope(msgspec.Struct, frozen=True):
    module: str
    keys: frozenset[str]  # that it always has
    may_be_the_event: bool  # A class may describe it whole, and then gets it unopened.


_OBJECTS = tuple(
    _Envelope(module, frozenset(keys.split()), may_be_the_event)
    for module, keys, may_be_the_event in (
        ("cloudevents", "specversion type", False),
        ("eventbridge", "detail-type detail", False),
        ("sns", "TopicArn Message", False),
        ("sns", "EventSource Sns", False),
        ("masstransit", "messageType message", True),
        ("pubsub", "message", False),
        ("s3", "Event", False),
        ("s3", "eventSource s3", False),
        ("dynamodb", "eventSource dynamodb", False),
        ("records", "Records", True),
        ("event_grid", "eventType eventTime id data", True),
        ("kafka_connect", "schema payload", True),
    )
)
# For bodies that are no JSON object, by their first bytes.
_OTHERS = {
    KPL_MARK: "kpl",
    b"\x89BIN\r\n\x1a\n": "faststream",
    b"[": "event_grid",
}
# Around JSON only. An app's decoder gets the frame too, which names the schema.
_SCHEMA_REGISTRY_FRAME = b"\0", 5

_ANY_KEY = frozenset().union(*(each.keys for each in _OBJECTS)) - {"id", "type", "eventType"}


def unwrap(message: Content, convert: Convert | None = None) -> list[Content]:
    """Usually one content; an S3 notification or an aggregate may hold several."""
    return _Unwrapping().contents(with_headers(message, message.headers), convert, _MAX_ENVELOPES)


class _Unwrapping:
    room = MAX_BYTES  # for all that is decompressed, or many small parts could still fill memory

    def contents(self, content: Content, convert: Convert | None, depth: int) -> list[Content]:
        if content.holds_no_event:
            return [content]
        if depth < 0:
            raise DeserializationError(f"more than {_MAX_ENVELOPES} envelopes, one inside another")
        parsed = _parse(content)
        if parsed.event:
            return [parsed]
        if parsed.fields is None and content.own_headers:
            content = self._as_declared(content)
            parsed = content if content.problem else _parse(content)
        if inner := _open(parsed):
            return [found for each in inner for found in self.contents(each, convert, depth - 1)]
        if convert and (body := convert(replace(parsed, body=content.body))) is not None:
            converted = replace(content, body=body, own_headers={}, problem=None)
            return self.contents(converted, None, depth)
        if parsed.fields is not None:
            return [parsed]
        first, size = _SCHEMA_REGISTRY_FRAME
        framed = Content(content.body[size:])
        if content.body.startswith(first) and _parse(framed).fields is not None:
            return self.contents(
                replace(content, body=framed.body, own_headers={}), None, depth - 1
            )
        return [content if content.problem else _refused(content)]

    def _as_declared(self, content: Content) -> Content:
        from ..declared import undo_encodings

        try:
            body = undo_encodings(content.body, content.own_headers, self.room)
        except DeserializationError as error:
            return replace(content, problem=str(error))
        if body is not content.body:
            self.room -= len(body)
        return replace(content, body=body)


def _parse(content: Content) -> Content:
    body = content.body.removeprefix(codecs.BOM_UTF8)
    check_size(body)
    if not body and (content.id or content.types):
        return replace(content, body=b"{}", fields={})  # The envelope is all there is to say.
    try:
        return replace(content, body=body, fields=_fields_in(body))
    except (ValueError, DeserializationError):
        return content


def _fields_in(body: bytes) -> Fields:
    check_depth(body)
    fields = decode_fields(body)
    if not body.isascii():
        body.decode()  # msgspec does not look inside the values that it leaves raw.
    return fields


def _refused(content: Content) -> Content:
    from ..refusals import is_other_json, why_unreadable

    body = content.body.removeprefix(codecs.BOM_UTF8)
    problem = why_unreadable(body, content.own_headers)
    return replace(content, body=body, problem=problem, is_other_json=is_other_json(body))


def _open(content: Content) -> list[Content] | None:
    fields = content.fields
    if fields is not None and _ANY_KEY.isdisjoint(fields):
        return None
    around = content.around if fields is None else (fields, *content.around)
    outer = replace(content, fields=None, own_headers={}, around=around)
    try:
        if fields is None:
            start = content.body.lstrip()[:8]
            module = next((it for magic, it in _OTHERS.items() if start.startswith(magic)), None)
            return _opener(module)(outer, {}) if module and not content.problem else None
        # What names its own type is an event, whatever else its fields are called.
        keys = set(fields)
        own_type = keys & {"event_type", "eventType"}
        for each in _OBJECTS:
            if own_type <= each.keys <= keys:
                whole = content.whole or (content if each.may_be_the_event else None)
                if inner := _opener(each.module)(replace(outer, whole=whole), fields):
                    return inner
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise DeserializationError(f"malformed envelope: {one_line(repr(error))}") from None
    return None


@functools.cache
def _opener(module: str) -> Opener:
    """Imported only once such an envelope arrives."""
    opener: Opener = importlib.import_module(f"{__name__}.{module}").contents
    return opener
