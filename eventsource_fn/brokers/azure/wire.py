"""A Storage Queue's messages, which are text of up to 64 KiB and have no headers."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec.structs import replace

from ...delivery.letters import Cause, DeadLetter
from ...delivery.values import REPLAY_COUNT, Delivery
from ..letters import cause_fields, progress_field, read_letter

MOST_BYTES = 64 * 1024

_BASE64 = {"content-encoding": "base64"}


class _Wrapped(msgspec.Struct, omit_defaults=True):
    """A message with its headers. Its body is in `text`, or else in `data`."""

    eventsource_fn_headers: dict[str, str]
    text: str = ""
    data: bytes = b""


def text_of(body: bytes) -> str:
    """The Functions host expects base64 unless it is told otherwise."""
    return b64encode(body).decode()


def opened(message: bytes) -> tuple[bytes, Mapping[str, str]]:
    """The body and its headers. JSON is never valid base64, so it is left as it is."""
    with suppress(ValueError):
        message = b64decode(b"".join(message.splitlines()), validate=True)
    with suppress(ValueError, RecursionError):
        found = msgspec.json.decode(message, type=_Wrapped)
        return found.data or found.text.encode(), found.eventsource_fn_headers
    return message, _BASE64  # The host may have taken off one layer of two.


def dead_letter_text(delivery: Delivery, cause: Cause, group: str) -> str:
    """The largest form that fits. The last is the message alone, as the host would move it."""
    body = delivery.body or b""
    for each in (cause, cause.brief()):
        text = _wrapped(body, {**delivery.headers, **cause_fields(each, group)})
        if len(text) <= MOST_BYTES:
            return text
    return _bare(body)


def letter_of(text: str, position: str, written_at: datetime | None) -> DeadLetter:
    body, headers = opened(text.encode())
    cause = {"dlq_error_message": "moved here with no cause, as the Functions host does", **headers}
    letter = read_letter(body, headers, position, None, cause, written_at)
    if len(replay_text(letter)) > MOST_BYTES:
        return replace(letter, not_replayable="it is too large for a Storage Queue")
    return letter


def replay_text(letter: DeadLetter) -> str:
    """As it was sent, unless its id, its type or its progress would be lost without headers."""
    progress = progress_field(letter)
    if not progress and all(
        it.encode() in letter.body for it in (letter.event_id, letter.event_type)
    ):
        return _bare(letter.body)
    headers = {k: v for k, v in letter.headers.items() if not k.startswith("dlq_")} | progress
    text = _wrapped(letter.body, {"event_id": letter.event_id, **headers, REPLAY_COUNT: "1"})
    return text if len(text) <= MOST_BYTES else _bare(letter.body)


def _bare(body: bytes) -> str:
    """What came as plain text may be too long for base64."""
    return text if len(text := text_of(body)) <= MOST_BYTES else _as_text(body) or text


def _wrapped(body: bytes, headers: dict[str, str]) -> str:
    text = _as_text(body)
    return text_of(msgspec.json.encode(_Wrapped(headers, text, b"" if text else body)))


def _as_text(body: bytes) -> str:
    with suppress(UnicodeDecodeError):
        return body.decode()
    return ""
