"""Take events out of SNS, EventBridge, S3, DynamoDB, Pub/Sub and CloudEvents envelopes."""

from __future__ import annotations

import binascii
import codecs
from base64 import b64decode
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from ..app.errors import DeserializationError
from ..app.events import Event
from ..app.text import one_line
from . import aws_events
from .encoding import TRACE_HEADERS
from .limits import check_limits

Fields = dict[str, Raw]

_MAX_ENVELOPES = 8
_KPL_MAGIC = b"\xf3\x89\x9a\xc2"
_CLOUDEVENTS_PREFIXES = ("ce-", "ce_", "cloudEvents_", "cloudEvents:")

# These name the transport, not what happened.
_CARRIER_TYPES = {"com.dapr.event.sent", "google.cloud.pubsub.topic.v1.messagePublished"}

_decode_fields = msgspec.json.Decoder(Fields).decode


class Content(msgspec.Struct, frozen=True):
    """What is left once the envelopes are off, with what the innermost ones said about it."""

    body: bytes
    headers: Mapping[str, str]
    fields: Fields | None = None  # the body, if it is a JSON object
    problem: str | None = None  # why the body is not JSON
    type: str | None = None
    id: str | None = None
    time: str | None = None
    id_scope: str = ""  # a CloudEvent's id is unique only within its source
    resource: str = ""  # the EventBridge rule or schedule that sent it
    event: Event | None = None  # for records that map to a class of ours
    is_test: bool = False  # the platform checking that it can deliver


def unwrap(body: bytes, headers: Mapping[str, str]) -> list[Content]:
    """Usually one content; an S3 notification may hold several."""
    return _unwrap(_with_headers(Content(body, {}), headers), _MAX_ENVELOPES)


def text_of(fields: Fields, *names: str | None) -> str | None:
    """The first of these fields that holds text or a whole number."""
    for name in names:
        if name in fields:
            value = _value(fields, name)
            if (isinstance(value, str) and value) or type(value) is int:
                return str(value)
    return None


def _unwrap(content: Content, depth: int) -> list[Content]:
    if content.is_test:
        return [content]
    if depth < 0:
        raise DeserializationError(f"more than {_MAX_ENVELOPES} envelopes, one inside another")
    content = _parse(content)
    fields = content.fields
    if fields is None or content.event or "event_type" in fields or "eventType" in fields:
        return [content]
    try:
        inner = _open(replace(content, fields=None), fields)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise DeserializationError(f"malformed envelope: {one_line(repr(error))}") from None
    if inner is None:
        return [content]
    return [found for each in inner for found in _unwrap(each, depth - 1)]


def _parse(content: Content) -> Content:
    body = content.body.removeprefix(codecs.BOM_UTF8)
    check_limits(body)
    if body.startswith(_KPL_MAGIC):
        raise DeserializationError(
            "KPL aggregated records are not supported: turn aggregation off in the producer"
        )
    try:
        if body.lstrip()[:1] != b"{":
            msgspec.json.decode(body, type=Raw)
            return replace(content, body=body)
        fields = _decode_fields(body)
    except ValueError as error:
        return replace(content, problem=f"the body is not JSON: {error}")
    if not body.isascii():
        for name, raw in fields.items():
            try:
                str(raw, "utf-8")
            except UnicodeDecodeError:
                return replace(content, problem=f"the field `{one_line(name)}` is not valid UTF-8")
    return replace(content, body=body, fields=fields)


def _open(outer: Content, fields: Fields) -> list[Content] | None:
    """What is inside, or None if these fields are no envelope."""
    if "specversion" in fields and "type" in fields:
        return [_open_cloudevent(outer, fields)]
    if "detail-type" in fields and "detail" in fields:
        return [_open_eventbridge(outer, fields)]
    if "Message" in fields and "TopicArn" in fields:
        return [_open_sns(outer, fields)]
    if "Sns" in fields and text_of(fields, "EventSource") == "aws:sns":
        return [_open_sns(outer, _decode_fields(fields["Sns"]))]
    if _is_pubsub(fields):
        return [_open_pubsub(outer, _value(fields, "message"))]
    if text_of(fields, "Event") == "s3:TestEvent":
        return [replace(outer, type="s3:TestEvent", is_test=True)]
    if "s3" in fields and text_of(fields, "eventSource") == "aws:s3":
        return [replace(outer, event=aws_events.from_s3_record(_decode(outer.body)))]
    if "dynamodb" in fields and text_of(fields, "eventSource") == "aws:dynamodb":
        return [replace(outer, event=aws_events.from_dynamodb_record(_decode(outer.body)))]
    if fields.keys() == {"Records"} and b'"aws:' in outer.body:
        records = msgspec.json.decode(fields["Records"], type=list[Raw])
        return [replace(outer, body=bytes(record)) for record in records] or None
    return None


def _open_cloudevent(outer: Content, fields: Fields) -> Content:
    if encoded := text_of(fields, "data_base64"):
        body = _from_base64(encoded, "data_base64")
    else:
        body = _payload(fields.get("data"))
    attributes = {name: text_of(fields, name) for name in ("type", "id", "time", "source")}
    # Under the names that they have in binary mode.
    headers = _traced(outer, fields) | _texts(
        fields, fields.keys() - {"data", "data_base64"}, "ce-"
    )
    return _as_cloudevent(replace(outer, body=body, headers=headers), attributes)


def _texts(fields: Fields, names: Iterable[str], prefix: str = "") -> dict[str, str]:
    return {prefix + name: text for name in names if (text := text_of(fields, name))}


def _traced(content: Content, fields: Fields) -> dict[str, str]:
    trace = {name: value for name in TRACE_HEADERS if (value := text_of(fields, name))}
    return {**content.headers, **trace}


def _as_cloudevent(content: Content, attributes: Mapping[str, str | None]) -> Content:
    return replace(
        content,
        type=content.type if attributes["type"] in _CARRIER_TYPES else attributes["type"],
        id=attributes["id"] or content.id,
        time=attributes["time"] or content.time,
        id_scope=attributes["source"] or "",
    )


def _with_headers(content: Content, headers: Mapping[str, str]) -> Content:
    """Add a layer's headers, which in CloudEvents' binary mode are an envelope themselves."""
    content = replace(content, headers={**content.headers, **headers})
    for prefix in _CLOUDEVENTS_PREFIXES:
        if prefix + "type" in headers:
            names = ("type", "id", "time", "source")
            attributes = {name: headers.get(prefix + name) for name in names}
            trace = {n: headers[prefix + n] for n in TRACE_HEADERS if prefix + n in headers}
            body, merged = content.body or b"{}", {**content.headers, **trace}
            return _as_cloudevent(replace(content, body=body, headers=merged), attributes)
    return content


def _open_eventbridge(outer: Content, fields: Fields) -> Content:
    body = _payload(fields["detail"])
    detail = _decode_fields(body)
    inner = replace(
        outer,
        body=body,
        # EventBridge has no headers, so a trace travels in the detail.
        headers=_traced(outer, detail)
        | _texts(fields, ("source", "detail-type", "account", "region")),
        type=text_of(fields, "detail-type"),
        id=text_of(fields, "id") or outer.id,
        time=text_of(fields, "time"),
        id_scope="",
        resource=str((_value(fields, "resources") or [""])[0]),
    )
    if text_of(fields, "source") == "aws.s3" and "object" in detail:
        return replace(inner, event=aws_events.from_s3_eventbridge(_decode(outer.body)))
    return inner


def _open_sns(outer: Content, fields: Fields) -> Content:
    attributes = _value(fields, "MessageAttributes") or {}
    inner = replace(
        outer,
        body=_value(fields, "Message").encode(),
        headers={**outer.headers, **_texts(fields, ("Subject", "TopicArn"))},
        id=text_of(fields, "MessageId") or outer.id,
        time=text_of(fields, "Timestamp"),
    )
    return _with_headers(inner, {name: str(each["Value"]) for name, each in attributes.items()})


def _is_pubsub(fields: Fields) -> bool:
    if "message" not in fields or not fields.keys() <= {
        "message",
        "subscription",
        "deliveryAttempt",
    }:
        return False
    message = _value(fields, "message")
    return isinstance(message, dict) and not message.keys().isdisjoint(
        ("data", "attributes") if "subscription" in fields else ("messageId", "message_id")
    )


def _open_pubsub(outer: Content, message: dict[str, Any]) -> Content:
    headers = {name: str(value) for name, value in (message.get("attributes") or {}).items()}
    if "googclient_traceparent" in headers:
        headers.setdefault("traceparent", headers["googclient_traceparent"])
    message_id = message.get("messageId") or message.get("message_id")
    inner = replace(
        outer,
        body=_from_base64(message.get("data") or "", "message.data") or b"{}",
        id=str(message_id) if message_id else outer.id,
        time=message.get("publishTime") or outer.time,
    )
    return _with_headers(inner, headers)


def _payload(raw: Raw | None) -> bytes:
    """An envelope's data, which some senders leave out and others encode twice."""
    body = b"null" if raw is None else bytes(raw)
    if body.startswith(b'"{'):
        return str(_decode(body)).encode()
    return b"{}" if body == b"null" else body


def _from_base64(text: str, field: str) -> bytes:
    try:
        return b64decode(text, validate=True)
    except binascii.Error as error:
        raise DeserializationError(f"the field `{field}` is not base64: {error}") from None


def _value(fields: Fields, name: str) -> Any:
    return _decode(fields[name]) if name in fields else None


_decode = msgspec.json.Decoder().decode
