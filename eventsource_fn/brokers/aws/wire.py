"""SQS messages and their attributes, in the shapes of boto3."""

from __future__ import annotations

import re
import uuid
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from ...app.ids import derived_id
from ...app.text import printable
from ...codec.encoding import DOMAIN_HEADERS, PARTITION_KEY, TRACE_HEADERS, Message
from ...delivery.letters import Cause, DeadLetter
from ...delivery.values import REPLAY_COUNT, Delivery, Source
from ..letters import as_text, cause_fields, progress_field, read_letter, whole_number

Entry = dict[str, Any]
Attributes = dict[str, dict[str, Any]]

_MOST_ATTRIBUTES = 10
_SENT_HEADERS = ("event_type", "event_id", *TRACE_HEADERS)
_BODY_ONLY = {"occurred_at", *DOMAIN_HEADERS}  # SQS takes only ten attributes.
# Compiled on first use, which a Lambda function's cold start seldom reaches.
_NOT_XML = "[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"
_FIFO_ID = r"[!-~]{1,128}"
_ATTRIBUTE_NAME = r"(?ai)(?!aws\.|amazon\.)[\w-]+(\.[\w-]+)*"

ORIGINAL_QUEUE = "dlq_original_queue"
# JSON: the cause, the attributes that found no room of their own, and how the body is encoded.
_DETAILS = "dlq_details"


class Received(msgspec.Struct):
    """What a dead letter keeps of a message from SQS, beyond its body."""

    attributes: Attributes
    group_id: str | None
    queue: str = ""
    handle: str = ""
    receives: int = 1
    first_received_at: float = 0.0  # in epoch seconds


class _Details(msgspec.Struct, omit_defaults=True):
    cause: dict[str, str] = {}
    attributes: dict[str, tuple[str, str]] = {}  # name: data type, and text or base64
    base64_body: bool = False


def name_of(arn: str) -> str:
    """Of a queue or a topic. A plain name stays as it is."""
    return arn.rpartition(":")[2]


def source_of(name: str) -> Source:
    # FIFO retries in place: giving a failure back would cost those behind it a receive each.
    is_fifo = name.endswith(".fifo")
    return Source(system="aws_sqs", name=name, ordered=is_fifo, retry_in_place=is_fifo)


def entry_of(message: Message, is_fifo: bool) -> Entry:
    sent = {name: value for name, value in message.headers.items() if name not in _BODY_ONLY}
    entry = {"MessageBody": _json_text(message.body), "MessageAttributes": _attributes(sent)}
    if is_fifo:
        event_id = message.headers.get("event_id") or str(uuid.uuid4())
        entry["MessageGroupId"] = _fifo_id(message.key or event_id)
        # Two events may share an id, and SQS would accept the second only to drop it.
        entry["MessageDeduplicationId"] = derived_id(event_id, message.body)
    return entry


def delivery_of(queue: str, message: Entry) -> Delivery:
    system, attributes = message.get("Attributes", {}), message.get("MessageAttributes", {})
    group_id, handle = system.get("MessageGroupId"), message.get("ReceiptHandle", "")
    receives = max(whole_number(system.get("ApproximateReceiveCount")), 1)
    first_received_at = float(system.get("ApproximateFirstReceiveTimestamp", 0)) / 1000
    return Delivery(
        message["Body"].encode(errors="surrogatepass"),
        message["MessageId"],
        headers_of(attributes, group_id),
        receives,
        (queue, group_id) if queue.endswith(".fifo") else None,
        Received(attributes, group_id, queue, handle, receives, first_received_at),
        source=name_of(queue),
        sent_at=system.get("SentTimestamp"),
    )


def headers_of(attributes: Attributes, group_id: str | None = None) -> dict[str, str]:
    headers = {name: as_text(_value_of(attribute)) for name, attribute in attributes.items()}
    return {PARTITION_KEY: group_id, **headers} if group_id else headers


def dead_letter_entries(
    delivery: Delivery, cause: Cause, group: str, is_fifo: bool
) -> Iterator[Entry]:
    """The dead letter, then ever smaller forms of it for a queue that finds it too large."""
    received = delivery.receipt
    if not isinstance(received, Received):
        key = None if delivery.key is None else str(delivery.key)
        received = Received(_attributes(delivery.headers), key)
    body, is_base64 = _as_message_body(delivery.body or b"")
    entry = {"MessageBody": body, **_fifo_fields(received.group_id, is_fifo)}
    for each in (cause, cause.brief()):
        fields = cause_fields(each, group) | {ORIGINAL_QUEUE: name_of(received.queue)}
        shown = _attributes(
            {name: fields[name] for name in ("dlq_error_type", "dlq_error_message")}
        )
        yield entry | _with_details(received.attributes, shown, _Details(fields, {}, is_base64))
    yield entry | _with_details(received.attributes, {}, _Details({}, {}, is_base64))


def letter_of(queue: str, message: Entry) -> DeadLetter:
    delivery = delivery_of(queue, message)
    received, body = delivery.receipt, delivery.body or b""
    details = _Details()
    with suppress(ValueError):
        details = msgspec.json.decode(delivery.headers.get(_DETAILS, ""), type=_Details)
    if details.base64_body:
        body = b64decode(body)
    received.attributes = {k: v for k, v in received.attributes.items() if not k.startswith("dlq_")}
    for name, (data_type, text) in details.attributes.items():
        is_binary = data_type.startswith("Binary")
        value = {"BinaryValue": b64decode(text)} if is_binary else {"StringValue": text}
        received.attributes[name] = {"DataType": data_type, **value}
    headers = {**delivery.headers, **headers_of(received.attributes), **details.cause}
    headers.pop(_DETAILS, None)
    if redriven_from := message.get("Attributes", {}).get("DeadLetterQueueSourceArn"):
        headers[ORIGINAL_QUEUE] = name_of(redriven_from)
    sent_ms = message.get("Attributes", {}).get("SentTimestamp")
    sent_at = datetime.fromtimestamp(int(sent_ms) / 1000, UTC) if sent_ms else None
    cause, problem = details.cause, None
    if not cause:
        body, cause, problem = _written_by_aws(body, headers)
    if _as_message_body(body)[1]:
        problem = "its body is not text that SQS accepts"
    letter = read_letter(body, headers, delivery.id, received, cause, sent_at)
    return replace(letter, not_replayable=problem)


def replay_entry(letter: DeadLetter, is_fifo: bool) -> Entry:
    received = letter.receipt
    # The replay gets a new message id, so the event's id travels in an attribute.
    wanted = _attributes({"event_id": letter.event_id})
    original = {k: v for k, v in received.attributes.items() if _is_attribute_name(k)}
    ranked = sorted(original.items(), key=lambda item: item[0] not in _SENT_HEADERS)
    is_named = letter.event_id.encode() in letter.body
    attributes = dict(ranked) | wanted if is_named else wanted | dict(ranked)
    attributes |= _attributes({**progress_field(letter), REPLAY_COUNT: "1"})  # These displace none.
    return {
        "MessageBody": letter.body.decode(),
        "MessageAttributes": dict(list(attributes.items())[:_MOST_ATTRIBUTES]),
        **_fifo_fields(received.group_id, is_fifo),
    }


def _written_by_aws(
    body: bytes, headers: Mapping[str, str]
) -> tuple[bytes, dict[str, str], str | None]:
    """The event, its cause and why it cannot be replayed, for a letter that is not ours."""
    record: Any = None
    with suppress(ValueError, RecursionError):
        record = msgspec.json.decode(body)
    match record:
        case {"requestContext": dict() as context}:  # Lambda's on-failure record
            response = record.get("responsePayload")
            error = response if isinstance(response, dict) else {}
            invocations = whole_number(context.get("approximateInvokeCount"))
            cause = {
                "dlq_error_type": str(error.get("errorType", "")),
                "dlq_error_message": str(error.get("errorMessage") or context.get("condition", "")),
                "dlq_retry_count": str(invocations - 1) if invocations else "",
                "dlq_timestamp": str(record.get("timestamp", "")),
            }
            if "requestPayload" in record:
                return msgspec.json.encode(record["requestPayload"]), cause, None
            return body, cause, "Lambda recorded only its place in the stream, not the event"
        case {"FunctionName": str(), "Payload": str(payload)}:  # Scheduler's call of Lambda
            body = payload.encode(errors="surrogatepass")
    # A function's own DLQ and EventBridge's name the error in attributes; a redrive names none.
    message = headers.get("ErrorMessage") or headers.get("ERROR_MESSAGE")
    cause = {
        "dlq_error_type": headers.get("ERROR_CODE", ""),
        "dlq_error_message": message or "moved here with no cause, as a redrive policy does",
    }
    return body, cause, None


def _with_details(original: Attributes, shown: Attributes, details: _Details) -> Entry:
    kept: Attributes = {}
    room = _MOST_ATTRIBUTES - len(shown) - bool(details.cause or details.base64_body)
    if len(original) > room or not all(map(_is_attribute_name, original)):
        room = _MOST_ATTRIBUTES - len(shown) - 1
    for name, attribute in sorted(original.items(), key=lambda item: item[0] not in _SENT_HEADERS):
        value = _value_of(attribute)
        is_binary = isinstance(value, bytes)
        if len(kept) < room and _is_attribute_name(name) and value:
            field = "BinaryValue" if is_binary else "StringValue"
            kept[name] = {"DataType": attribute["DataType"], field: value}
        elif value:
            text = b64encode(value).decode() if isinstance(value, bytes) else value
            details.attributes[name] = attribute["DataType"], text
    if details != _Details():
        text = _json_text(msgspec.json.encode(details))
        kept[_DETAILS] = {"DataType": "String", "StringValue": text}
    return {"MessageAttributes": kept | shown}


def _attributes(headers: Mapping[str, str]) -> Attributes:
    return {
        name: {
            "DataType": "String",
            "StringValue": re.sub(_NOT_XML, lambda c: printable(c[0]), value),
        }
        for name, value in headers.items()
        if value
    }


def _value_of(attribute: dict[str, Any]) -> str | bytes:
    value: str | bytes = attribute.get("StringValue") or attribute.get("BinaryValue") or ""
    return value


def _is_attribute_name(name: str) -> bool:
    return len(name) <= 256 and re.fullmatch(_ATTRIBUTE_NAME, name) is not None


def _json_text(document: bytes) -> str:
    """The same JSON, with an escape for each character that SQS refuses."""
    return re.sub(_NOT_XML, lambda found: f"\\u{ord(found[0]):04x}", document.decode())


def _as_message_body(body: bytes) -> tuple[str, bool]:
    with suppress(UnicodeDecodeError):
        if (text := body.decode()) and not re.search(_NOT_XML, text):
            return text, False
    return b64encode(body).decode() or "====", True  # SQS takes no empty body.


def _fifo_fields(group_id: str | None, is_fifo: bool) -> Entry:
    if not is_fifo:
        return {}
    # A deduplication id that SQS has seen within five minutes would drop the message silently.
    fresh = str(uuid.uuid4())
    return {"MessageGroupId": _fifo_id(group_id or fresh), "MessageDeduplicationId": fresh}


def _fifo_id(text: str) -> str:
    return text if re.fullmatch(_FIFO_ID, text) else derived_id(text)
