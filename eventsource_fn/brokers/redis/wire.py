"""Stream names and entry fields, as eventsource-py has them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from ...codec.encoding import Message
from ...delivery.letters import Cause, DeadLetter
from ...delivery.progress import LETTER_PROGRESS
from ...delivery.values import REPLAY_COUNT, REPLAY_GROUP, Delivery, Source
from ..letters import as_text, cause_fields, read_letter
from ..port import Settings

Fields = dict[bytes, bytes]

# eventsource-py's names for what it adds to a dead letter.
_ORIGINAL_ID = b"original_message_id"
_RETRY_COUNT = b"retry_count"
# On the replayed copy of an entry whose id came from its place in the stream.
_REPLAY_ID = "replay_event_id"
_REPLAY_FIELDS = (REPLAY_GROUP, REPLAY_COUNT, _REPLAY_ID, LETTER_PROGRESS)

_BODIES = (b"payload", b"__data__")  # The second is FastStream's.
_BODY_ONLY = frozenset({"aggregate_version", "correlation_id", "causation_id", "actor_id"})


class Names:
    def __init__(self, settings: Settings) -> None:
        self.sources = settings.sources or (f"{settings.prefix}:stream",)
        self.dlq = settings.dlq or f"{settings.prefix}:stream_dlq"
        self.group = settings.group
        self.source = Source(
            system="redis",
            name=",".join(self.sources),
            group=self.group,
            shared=True,
            ordered=settings.ordered,
            retry_in_place=settings.ordered,
            keeps_progress=True,
        )

    def workers_of(self, stream: str) -> str:
        return f"{stream}:workers:{self.group}"


def fields_of(message: Message) -> Fields:
    headers = {k: v for k, v in message.headers_with_key().items() if k not in _BODY_ONLY}
    if "aggregate_id" in headers:
        headers.setdefault("tenant_id", "")
    fields = encoded(headers)
    fields[b"payload"] = message.body
    return fields


def delivery_of(stream: str, entry_id: str, fields: Fields) -> Delivery:
    try:
        headers = {k.decode(): v.decode() for k, v in fields.items() if k not in _BODIES}
    except UnicodeDecodeError:
        headers = {as_text(k): as_text(v) for k, v in fields.items() if k not in _BODIES}
    if _REPLAY_ID in headers:
        headers["event_id"] = headers[_REPLAY_ID]
    body = fields.get(b"payload")
    if body is None:
        body = _body_of(fields)
    # An id starts with the time in milliseconds, unless the producer has chosen it.
    sent_at = entry_id[:13] if entry_id[13:14] == "-" else None
    return Delivery(
        body, entry_id, headers, 1, None, fields, stream, source=stream, sent_at=sent_at
    )


def dead_letter_fields(delivery: Delivery, cause: Cause, group: str) -> Fields:
    added = encoded(cause_fields(cause, group))
    added[_RETRY_COUNT] = added[b"dlq_retry_count"]
    if not isinstance(delivery.receipt, dict):  # It came from another source.
        return {**encoded(dict(delivery.headers)), b"payload": delivery.body or b"", **added}
    added |= {_ORIGINAL_ID: delivery.id.encode(), b"dlq_original_stream": delivery.origin.encode()}
    # An entry with no payload has the event's own fields, whose names may clash with ours.
    clashes = (delivery.receipt.keys() & added.keys()) - {LETTER_PROGRESS.encode()}
    hidden = {b"dlq_shadowed_" + name: delivery.receipt[name] for name in sorted(clashes)}
    return {**delivery.receipt, **hidden, **added}


def letter_of(entry_id: str, fields: Fields) -> DeadLetter:
    headers = {as_text(k): as_text(v) for k, v in fields.items() if k not in _BODIES}
    return read_letter(
        _body_of(original_of(fields)),
        headers,
        entry_id,
        fields,
        {"dlq_retry_count": headers.get("retry_count", ""), **headers},
        datetime.fromtimestamp(int(entry_id.partition("-")[0]) / 1000, UTC),
    )


def copy_for(group: str, fields: Fields, event_id: str) -> Fields:
    """For when an entry must run again but is no longer in the stream. Our other groups skip it."""
    return {**fields, **encoded({REPLAY_GROUP: group, _REPLAY_ID: event_id})}


def original_of(fields: Fields) -> Fields:
    ours = (_ORIGINAL_ID, _RETRY_COUNT)
    kept = {k: v for k, v in fields.items() if k not in ours and not k.startswith(b"dlq_")}
    prefix = b"dlq_shadowed_"
    return kept | {k.removeprefix(prefix): v for k, v in fields.items() if k.startswith(prefix)}


def _body_of(fields: Fields) -> bytes:
    for name in _BODIES:
        if name in fields:
            return fields[name]
    # Bytes that are not UTF-8 pass through, so that the decoder can name their field.
    text = {
        k.decode(errors="replace"): v.decode(errors="surrogateescape") for k, v in fields.items()
    }
    text = {k: v for k, v in text.items() if k not in _REPLAY_FIELDS}
    return json.dumps(text, ensure_ascii=False).encode(errors="surrogateescape")


def encoded(headers: Mapping[str, str]) -> Fields:
    return {k.encode("utf-8", "replace"): v.encode("utf-8", "replace") for k, v in headers.items()}
