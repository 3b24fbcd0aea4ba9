"""Recognise a Lambda payload, and turn its records into deliveries."""

from __future__ import annotations

import json
import uuid
from base64 import b64decode
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from ...app.ids import derived_id
from ...app.text import describe, one_line
from ...brokers.aws.wire import Received, headers_of, name_of
from ...brokers.letters import as_text
from ...codec.content import part_id
from ...codec.encoding import NO_HEADERS, PARTITION_KEY
from ...codec.envelopes import KPL_MARK
from ...delivery.values import Delivery, Source

Record = dict[str, Any]

_ACCEPTED = (
    "accepted are batches from SQS, SNS, Kinesis, DynamoDB Streams, Kafka, Amazon MQ for "
    "RabbitMQ and S3, also through a pipe, EventBridge events, and a JSON object with an "
    "`event_type`"
)
# With a default event these would pass for one, and the caller would not get its answer.
_OTHER_TRIGGERS = {
    "CloudWatch Logs": {"awslogs"},
    "Firehose": {"invocationId", "deliveryStreamArn", "records"},
    "API Gateway or a load balancer": {"requestContext", "httpMethod"},
    "API Gateway or a function URL": {"requestContext", "routeKey"},
    "Cognito": {"triggerSource", "userPoolId"},
    "CloudFormation": {"RequestType", "ResponseURL"},
    "S3 Batch Operations": {"invocationSchemaVersion", "tasks"},
    "AWS Config": {"invokingEvent", "resultToken"},
    "CodePipeline": {"CodePipeline.job"},
}
# Under the names that they have in a worker.
_AMQP_PROPERTIES = {
    "contentType": "content-type",
    "contentEncoding": "content-encoding",
    "type": "type",
    "correlationId": "correlation_id",
    "replyTo": "reply_to",
    "appId": "app_id",
}


class UnknownPayloadError(ValueError):
    """The function was invoked with something that is no supported trigger's payload."""


class Batch(msgspec.Struct):
    kind: str  # as EVENTSOURCE_FN_PARTIAL_BATCH names it
    source: Source
    deliveries: list[Delivery]
    identifiers: list[Any]  # what a partial response calls each delivery


def recognise(payload: Any, group: str, request_id: str | None) -> Batch:
    if not payload or not isinstance(payload, dict | list):
        raise _unknown("the payload is empty, or not a JSON object")
    name, read = _trigger_of(payload)
    if read is None:
        return _direct(payload, group, request_id)
    try:
        batch = read(payload, group)
    except UnknownPayloadError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise _unknown(f"this {name} payload is malformed ({describe(error)})") from None
    if not batch.deliveries:
        raise _unknown(f"this {name} payload has no records")
    if batch.source.system != "aws_sqs":  # Only SQS counts its deliveries.
        for delivery in batch.deliveries:
            delivery.may_be_redelivered = True
    return batch


def _trigger_of(payload: Record | list[Any]) -> tuple[str, Callable[[Any, str], Batch] | None]:
    if isinstance(payload, list):
        return "Pipes", _pipe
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
            for label, keys in _OTHER_TRIGGERS.items():
                if keys <= payload.keys():
                    raise _unknown(f"an invocation by {label} is not supported")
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


def _direct(payload: Any, group: str, request_id: str | None) -> Batch:
    """Also EventBridge's events and ticks, whose envelopes the decoder opens."""
    system = "aws_eventbridge" if "detail-type" in payload else "aws_lambda"
    source = Source(system=system, name=group, refuses_untyped=True)
    delivery = Delivery(_json(payload), request_id or str(uuid.uuid4()), may_be_redelivered=True)
    return Batch("direct", source, [delivery], [None])


def _pipe(records: list[Any], group: str) -> Batch:
    """EventBridge Pipes sends a bare list, of records that are flatter than Lambda's own."""
    name = records[0].get("eventSource") if isinstance(records[0], dict) else None
    if name not in _TRIGGERS or name in ("aws:sns", "aws:s3"):
        raise _unknown(
            "this JSON array is no batch of EventBridge Pipes from a source that is supported, "
            "or an input transformer has changed it"
        )
    read = _TRIGGERS[name]
    if read is _rabbitmq:
        return read({"rmqMessagesByQueue": {records[0]["eventSourceKey"]: records}}, group)
    if read is _kafka:  # A pipe takes no partial response for Kafka.
        return replace(read({"records": {"": records}}, group), kind="kafka through a pipe")
    if read is _kinesis:
        records = [{"kinesis": each, **each} for each in records]
    batch = read({"Records": records}, group)
    # A pipe knows a stream's records by their `eventID`, not by their sequence numbers.
    identifiers = [each.id.partition("#")[0] for each in batch.deliveries]
    return replace(batch, kind="pipes", identifiers=identifiers)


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
            sent_at=system.get("SentTimestamp"),
        )
        if is_fifo or record.get("messageAttributes"):
            attributes = {
                k: _sqs_attribute(v) for k, v in (record.get("messageAttributes") or {}).items()
            }
            delivery.headers = headers_of(attributes, system.get("MessageGroupId"))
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
    deliveries, identifiers = [], []
    for record in records:
        data = record["kinesis"]
        position = record.get("eventID") or data["sequenceNumber"]
        for own_id, key, body, error in _user_records(position, data):
            delivery = Delivery(body, own_id, {PARTITION_KEY: key}, key=(stream, key), error=error)
            delivery.sent_at = data.get("approximateArrivalTimestamp")
            deliveries.append(delivery)
            identifiers.append(data["sequenceNumber"])
    source = _stream("aws_kinesis", stream, group, shared=True)
    return Batch("kinesis", source, deliveries, identifiers)


def _user_records(position: str, data: Record) -> list[tuple[str, str, bytes, str | None]]:
    """Each record of an aggregate is a message of its own: with its own id, key and dead letter."""
    body, error = _bytes(data["data"], "kinesis.data")
    if body.startswith(KPL_MARK):
        from ...codec.envelopes.kpl import records_of

        try:
            inner = enumerate(records_of(body))
            return [(part_id(position, number), key, it, None) for number, (key, it) in inner]
        except ValueError as damage:
            error = str(damage)
    return [(position, data["partitionKey"], body, error)]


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
        delivery = Delivery(body, f"{partition}-{offset}", headers, error=error, source=topic)
        if key:
            delivery.key = topic, str(key)
            headers.setdefault(PARTITION_KEY, as_text(_bytes(key)[0]))
        delivery.sent_at = max(int(record.get("timestamp") or 0), 0)
        deliveries.append(delivery)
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
            for name, header in _AMQP_PROPERTIES.items():
                if properties.get(name):
                    headers.setdefault(header, str(properties[name]))
            # With no id, one from the content would make two equal messages look like one.
            message_id = properties.get("messageId") or str(uuid.uuid4())
            delivery = Delivery(body, message_id, headers, error=error, source=queue)
            with suppress(ValueError):
                sent = " ".join(str(properties.get("timestamp")).split())
                delivery.sent_at = datetime.strptime(sent, "%b %d, %Y, %I:%M:%S %p")
            deliveries.append(delivery)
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
