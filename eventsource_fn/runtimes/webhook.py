"""An HTTP request from Pub/Sub, Cloud Scheduler or any CloudEvents sender, and its answer."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote

import msgspec

from ..app.application import manifest_of
from ..app.errors import DeserializationError
from ..app.ids import default_id
from ..app.text import describe
from ..brokers.gcp.wire import SYSTEM as PUBSUB
from ..brokers.gcp.wire import Pushed, last_part
from ..brokers.letters import whole_number
from ..codec.content import from_base64
from ..codec.encoding import TRACE_HEADERS
from ..delivery.progress import LETTER_PROGRESS
from ..delivery.values import DONE, REPLAY_COUNT, REPLAY_GROUP, Delivery, Source
from ..hosts.function import Host

log = logging.getLogger("eventsource_fn")

MAX_BODY_BYTES = 32 * 2**20  # Cloud Run's own limit

# Every sender retries a 500. Some treat a 4xx as final, and drop the event.
OK, FAILED = 200, 500

# All others are left out, so that no credential reaches a handler's log or a dead letter.
_KEPT_HEADERS = (
    "ce-",
    "x-goog-pubsub-",
    "x-cloudscheduler",
    "event_type",
    "event_id",
    "eventtype",
    "content-type",
    "content-encoding",
    *TRACE_HEADERS,
)
_REPLAY_ATTRIBUTES = (REPLAY_GROUP, REPLAY_COUNT, LETTER_PROGRESS)


class _Push(msgspec.Struct, rename="camel"):
    message: Pushed
    subscription: str = ""
    delivery_attempt: int = 0  # Pub/Sub counts only with a dead-letter policy.


class _Structured(msgspec.Struct):
    specversion: str
    id: str = ""
    data: msgspec.Raw = msgspec.Raw(b"null")


async def answer(
    host: Host, raw_headers: Iterable[tuple[str, str]], body: bytes, request: object
) -> int:
    """The status to reply with. It never raises, so that no detail can reach the caller."""
    try:
        app = manifest_of(host.app)
        headers = _kept(raw_headers, {it.lower() for it in (app.type_field, app.id_field) if it})
        subscription, deliveries = _deliveries(headers, body)
        source = _source(host, subscription, deliveries)
        verdicts = await host.invoke(source, deliveries, platform=request)
    except Exception as error:
        log.error("the request failed: %s", describe(error), exc_info=error)
        return FAILED
    return OK if all(verdict.outcome in DONE for verdict in verdicts) else FAILED


def too_large(limit: int) -> int:
    log.error("refused a request whose body is larger than %d bytes", limit)
    return FAILED


def _source(host: Host, subscription: str | None, deliveries: list[Delivery]) -> Source:
    name = host.app.name
    if subscription is None:
        return Source(system="http", name=name)
    # The topic that the app emits to is a bus, which also carries types that it does not handle.
    is_a_bus = last_part(subscription) in {f"{topic}-{name}" for topic in host.own_topics}
    if is_a_bus or deliveries[0].headers.get(REPLAY_GROUP, name) != name:
        return Source(system=PUBSUB, name=name, group=name, shared=True)
    return Source(system=PUBSUB, name=name)


def _kept(raw_headers: Iterable[tuple[str, str]], named_by_the_app: set[str]) -> dict[str, str]:
    headers = {}
    for raw_name, value in raw_headers:
        # gunicorn drops a header with an underscore, so `event-type` has to do as well.
        name = re.sub("^event-", "event_", raw_name.lower())
        if name.startswith("ce-"):
            if len(value) > 1 and value[0] == value[-1] == '"':
                value = re.sub(r"\\(.)", r"\1", value[1:-1])
            value = unquote(value)
        if name.startswith(_KEPT_HEADERS):
            headers[name] = value
        if raw_name.lower() in named_by_the_app:
            headers[raw_name.lower()] = value
    return headers


def _deliveries(headers: dict[str, str], body: bytes) -> tuple[str | None, list[Delivery]]:
    """With their subscription, if Pub/Sub has sent them."""
    if headers.get("x-cloudscheduler", "").lower() == "true":
        name = headers.get("x-cloudscheduler-jobname", "")
        time = headers.get("x-cloudscheduler-scheduletime")
        return None, [Delivery(body, f"{name}@{time}" if time else default_id(), headers)]
    if headers.get("content-type", "").lower().startswith("application/cloudevents-batch"):
        with suppress(ValueError, RecursionError):  # Else it fails as one undecodable message.
            events = msgspec.json.decode(body, type=list[msgspec.Raw])
            return None, [_delivery(headers, bytes(event))[1] for event in events]
    subscription, delivery = _delivery(headers, body)
    return subscription, [delivery]


def _delivery(headers: dict[str, str], body: bytes) -> tuple[str | None, Delivery]:
    message_id = headers.get("x-goog-pubsub-message-id") or headers.get("ce-id")
    attempt = whole_number(headers.get("x-goog-pubsub-delivery-attempt"))
    data, pushed, subscription = body, None, None
    if "x-goog-pubsub-message-id" in headers:
        subscription = headers.get("x-goog-pubsub-subscription-name", "")
    with suppress(ValueError, RecursionError):
        event = msgspec.json.decode(body, type=_Structured)
        message_id, data = event.id, bytes(event.data)
    with suppress(ValueError, RecursionError):
        push = msgspec.json.decode(data, type=_Push, strict=False)
        message_id, attempt = push.message.message_id or message_id, push.delivery_attempt
        if push.subscription and push.message.message_id:
            pushed, subscription = push.message, push.subscription
            attributes = (pushed.attributes or {}).items()
            headers = headers | {k: v for k, v in attributes if k in _REPLAY_ATTRIBUTES}
    # Plain HTTP has no id, and a guess from the body would make twins look like duplicates.
    delivery = Delivery(body, message_id or default_id(), headers, max(attempt, 1), receipt=pushed)
    delivery.sent_at = headers.get("x-goog-pubsub-publish-time")
    delivery.may_be_redelivered = bool(message_id) and attempt != 1
    if pushed:  # The request around it differs from one delivery to the next.
        with suppress(DeserializationError):
            delivery.payload = from_base64(pushed.data or "", "message.data") or b"{}"
    return subscription, delivery
