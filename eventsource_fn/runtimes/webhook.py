"""An HTTP request from Pub/Sub, Cloud Scheduler or any CloudEvents sender, and its answer."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote

import msgspec

from ..app.ids import default_id
from ..app.text import describe
from ..brokers.letters import whole_number
from ..codec.encoding import TRACE_HEADERS
from ..engine.values import DONE, Delivery, Source
from .host import Host

log = logging.getLogger("eventsource_fn")

MAX_BODY_BYTES = 32 * 2**20  # Cloud Run's own limit

# Every sender retries a 500. Some treat a 4xx as final, and drop the event.
OK, FAILED = 200, 500

# All others are left out, so that no credential reaches a handler's log or a dead letter.
_KEPT_HEADERS = (
    *("ce-", "x-goog-pubsub-", "x-cloudscheduler", "event_type", "event_id"),
    *("content-type", *TRACE_HEADERS),
)


class _PubSubMessage(msgspec.Struct, rename="camel"):
    message_id: str = ""


class _Push(msgspec.Struct, rename="camel"):
    message: _PubSubMessage
    delivery_attempt: int = 1


class _Structured(msgspec.Struct):
    specversion: str
    id: str = ""
    data: msgspec.Raw = msgspec.Raw(b"null")


async def answer(
    host: Host, raw_headers: Iterable[tuple[str, str]], body: bytes, request: object
) -> int:
    """The status to reply with. It never raises, so that no detail can reach the caller."""
    try:
        headers = _kept(raw_headers)
        source = Source(system=_system(headers, body), name=host.app.name)
        verdicts = await host.invoke(source, _deliveries(headers, body), platform=request)
    except Exception as error:
        log.error("the request failed: %s", describe(error), exc_info=error)
        return FAILED
    return OK if all(verdict.outcome in DONE for verdict in verdicts) else FAILED


def too_large(limit: int) -> int:
    log.error("refused a request whose body is larger than %d bytes", limit)
    return FAILED


def _kept(raw_headers: Iterable[tuple[str, str]]) -> dict[str, str]:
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
    return headers


def _system(headers: dict[str, str], body: bytes) -> str:
    is_pubsub = "x-goog-pubsub-message-id" in headers or b'"subscription"' in body
    return "gcp_pubsub" if is_pubsub else "http"


def _deliveries(headers: dict[str, str], body: bytes) -> list[Delivery]:
    if headers.get("x-cloudscheduler", "").lower() == "true":
        name = headers.get("x-cloudscheduler-jobname", "")
        time = headers.get("x-cloudscheduler-scheduletime")
        return [Delivery(body, f"{name}@{time}" if time else default_id(), headers)]
    if headers.get("content-type", "").lower().startswith("application/cloudevents-batch"):
        with suppress(ValueError, RecursionError):  # Else it fails as one undecodable message.
            events = msgspec.json.decode(body, type=list[msgspec.Raw])
            return [_delivery(headers, bytes(event)) for event in events]
    return [_delivery(headers, body)]


def _delivery(headers: dict[str, str], body: bytes) -> Delivery:
    message_id = headers.get("x-goog-pubsub-message-id") or headers.get("ce-id")
    attempt = whole_number(headers.get("x-goog-pubsub-delivery-attempt"))
    data = body
    with suppress(ValueError, RecursionError):
        event = msgspec.json.decode(body, type=_Structured)
        message_id, data = event.id, bytes(event.data)
    with suppress(ValueError, RecursionError):
        push = msgspec.json.decode(data, type=_Push, strict=False)
        message_id, attempt = push.message.message_id or message_id, push.delivery_attempt
    # Plain HTTP has no id, and a guess from the body would make twins look like duplicates.
    return Delivery(body, message_id or default_id(), headers, max(attempt, 1))
