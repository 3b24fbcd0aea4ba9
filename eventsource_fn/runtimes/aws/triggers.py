"""Recognise a Lambda payload, and turn its records into deliveries."""

from __future__ import annotations

import json
import uuid
from base64 import b64decode
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ...app.ids import derived_id
from ...app.text import describe, one_line
from ...brokers.aws.wire import Received, headers_of, name_of
from ...brokers.letters import as_text
from ...codec.encoding import NO_HEADERS
from ...engine.values import Delivery, Source

Record = dict[str, Any]

_ACCEPTED = (
    "accepted are batches from SQS, SNS, Kinesis, DynamoDB Streams, Kafka, Amazon MQ for "
    "RabbitMQ and S3, EventBridge events, and a JSON object with an `event_type`"
)


class UnknownPayloadError(ValueError):
    """The function was invoked with something that is no supported trigger's payload."""


class Batch(msgspec.Struct):
    kind: str  # as EVENTSOURCE_FN_PARTIAL_BATCH names it
    source: Source
    deliveries: list[Delivery]
    identifiers: list[Any]  # what a partial response calls each delivery


def recognise(payload: Any, group: str, request_id: str | None) -> Batch:
    if isinstance(payload, list):
        raise _unknown("a JSON array, as EventBridge Pipes sends, is not supported")
    if not payload or not isinstance(payload, dict):
        raise _unknown("the payload is empty, or not a JSON object")
    name, read = _trigger_of(payload)
    if read is None:
        return _direct(payload, group, request_id or str(uuid.uuid4()))
    try:
        batch = read(payload, group)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise _unknown(f"this {name} payload is malformed ({describe(error)})") from None
    if not batch.deliveries:
        raise _unknown(f"this {name} payload has no records")
    return batch


def _trigger_of(payload: Record) -> tuple[str, Callable[[Record, str], Batch] | None]:
    if "event_type" in payload or "eventType" in payload:
        return "", None
    match payload:
        case {"window": _, "state": _, "Records": _}:
            raise _unknown("tumbling windows are not supported")
        case {"Records": [{"eventSource": str(name)} | {"EventSource": str(name)}, *_]}:
            pass
        case {"Records": _}:
            raise _unknown("`Records` is empty, or names no event source")
        case {"eventSource": str(name)} if name in _TRIGGERS or name.startswith("aws:"):
            pass
        case _:
            return "", None
    if name not in _TRIGGERS:
        label = (
            "Amazon MQ for ActiveMQ" if name == "aws:mq" else f"the event source {one_line(name)}"
        )
        raise _unknown(f"{label} is not supported")
    return name, _TRIGGERS[name]


def _unknown(problem: str) -> UnknownPayloadError:
    return UnknownPayloadError(f"{problem}; {_ACCEPTED}")


def names_no_type(payload: Record) -> UnknownPayloadError:
    return _unknown(
        f"the payload, with the keys {one_line(', '.join(map(str, payload)))}, names no type"
    )


def _direct(payload: Record, group: str, request_id: str) -> Batch:
    """Also EventBridge's events and ticks, whose envelopes the decoder opens."""
    system = "aws_eventbridge" if "detail-type" in payload else "aws_lambda"
    source = Source(system=system, name=group, refuses_untyped=True)
    return Batch("direct", source, [Delivery(_json(payload), request_id)], [None])


def _sqs(payload: Record, group: str) -> Batch:
    records = payload["Records"]
    queue = name_of(records[0].get("eventSourceARN", ""))
    # Standard queues may carry a group id too, which orders nothing.
    is_fifo = queue.endswith(".fifo")
    deliveries, bare = [], Received({}, None, queue)
    for record in records:
        system = record.get("attributes") or {}
        delivery = Delivery(
            record["body"].encode("utf-8", "surrogatepass"),
            record["messageId"],
            NO_HEADERS,
            int(system.get("ApproximateReceiveCount", 1)),
            None,
            bare,
        )
        if is_fifo or record.get("messageAttributes"):
            attributes = {
                k: _sqs_attribute(v) for k, v in (record.get("messageAttributes") or {}).items()
            }
            delivery.headers = headers_of(attributes)
            delivery.receipt = Received(attributes, system.get("MessageGroupId"), queue)
            delivery.key = (queue, system.get("MessageGroupId")) if is_fifo else None
        deliveries.append(delivery)
    source = Source(system="aws_sqs", name=queue, ordered=is_fifo)
    return Batch("sqs", source, deliveries, [each.id for each in deliveries])


def _sqs_attribute(attribute: Record) -> Record:
    data_type = attribute.get("dataType", "String")
    if data_type.startswith("Binary"):
        return {"DataType": data_type, "BinaryValue": _bytes(attribute.get("binaryValue"))[0]}
    return {"DataType": data_type, "StringValue": attribute.get("stringValue")}


def _sns(payload: Record, group: str) -> Batch:
    records = payload["Records"]
    deliveries = [Delivery(_json(record), record["Sns"]["MessageId"]) for record in records]
    topic = name_of(records[0]["Sns"].get("TopicArn", ""))
    return Batch("sns", Source(system="aws.sns", name=topic), deliveries, [None] * len(records))


def _s3(payload: Record, group: str) -> Batch:
    bodies = [_json(record) for record in payload["Records"]]
    deliveries = [Delivery(body, derived_id(body)) for body in bodies]
    return Batch("s3", Source(system="aws_s3", name="s3"), deliveries, [None] * len(bodies))


def _kinesis(payload: Record, group: str) -> Batch:
    records = payload["Records"]
    stream = records[0].get("eventSourceARN", "").partition(":stream/")[2].partition("/")[0]
    deliveries = []
    for record in records:
        data = record["kinesis"]
        body, error = _bytes(data["data"], "kinesis.data")
        position = record.get("eventID") or data["sequenceNumber"]
        deliveries.append(Delivery(body, position, key=(stream, data["partitionKey"]), error=error))
    source = _stream("aws_kinesis", stream, group, shared=True)
    return Batch("kinesis", source, deliveries, [r["kinesis"]["sequenceNumber"] for r in records])


def _dynamodb(payload: Record, group: str) -> Batch:
    records = payload["Records"]
    table = records[0].get("eventSourceARN", "").partition(":table/")[2].partition("/")[0]
    deliveries = [
        Delivery(
            _json(r), r["eventID"], key=(table, json.dumps(r["dynamodb"]["Keys"], sort_keys=True))
        )
        for r in records
    ]
    source = _stream("aws_dynamodb", table, group, shared=False)
    return Batch("dynamodb", source, deliveries, [r["dynamodb"]["SequenceNumber"] for r in records])


def _kafka(payload: Record, group: str) -> Batch:
    deliveries, identifiers = [], []
    topic = ""
    for record in (each for records in payload["records"].values() for each in records):
        topic, offset, key = record["topic"], record["offset"], record.get("key")
        partition = f"{topic}-{record['partition']}"
        value = record.get("value")
        body, error = (None, None) if value is None else _bytes(value, "value")
        pairs = [pair for header in record.get("headers") or () for pair in header.items()]
        headers = {name: _signed_text(value) for name, value in reversed(pairs)}
        key = (topic, str(key)) if key else None
        deliveries.append(
            Delivery(body, f"{partition}-{offset}", headers, key=key, error=error, source=topic)
        )
        identifiers.append({"partition": partition, "offset": offset})
    return Batch("kafka", _stream("kafka", topic, group, shared=True), deliveries, identifiers)


def _rabbitmq(payload: Record, group: str) -> Batch:
    deliveries = []
    for name, messages in payload["rmqMessagesByQueue"].items():
        queue = name.partition("::")[0]
        for message in messages:
            properties = message.get("basicProperties") or {}
            body, error = _bytes(message.get("data"), "data")
            headers = {
                name: _signed_text(value.get("bytes"))
                if isinstance(value, dict)
                else as_text(value)
                for name, value in (properties.get("headers") or {}).items()
            }
            # With no id, one from the content would make two equal messages look like one.
            message_id = properties.get("messageId") or str(uuid.uuid4())
            deliveries.append(Delivery(body, message_id, headers, error=error, source=queue))
    queues = ",".join(name.partition("::")[0] for name in payload["rmqMessagesByQueue"])
    # It gives no attempt count, and sends a failed batch again for ever.
    source = Source(system="rabbitmq", name=queues, group=group, shared=True, retry_in_place=True)
    return Batch("rabbitmq", source, deliveries, [None] * len(deliveries))


_TRIGGERS: dict[str, Callable[[Record, str], Batch]] = {
    "aws:sqs": _sqs,
    "aws:sns": _sns,
    "aws:s3": _s3,
    "aws:kinesis": _kinesis,
    "aws:dynamodb": _dynamodb,
    "aws:kafka": _kafka,
    "SelfManagedKafka": _kafka,
    "aws:SelfManagedKafka": _kafka,
    "aws:rmq": _rabbitmq,
}


def _stream(system: str, name: str, group: str, shared: bool) -> Source:
    return Source(
        system=system, name=name, group=group, shared=shared, ordered=True, retry_in_place=True
    )


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _bytes(encoded: Any, field: str = "") -> tuple[bytes, str | None]:
    """The bytes; or the text as it came, with the reason why that message alone fails."""
    try:
        return b64decode(encoded or "", validate=True), None
    except (ValueError, TypeError) as error:
        return str(encoded).encode(errors="replace"), f"the field `{field}` is not base64: {error}"


def _signed_text(values: Iterable[int] | None) -> str:
    return as_text(bytes(value & 0xFF for value in values or ()))
