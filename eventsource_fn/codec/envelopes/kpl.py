"""An aggregate of the Kinesis Producer Library: a mark, a Protobuf message, and its MD5."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

from ..content import Content, Fields

_MARK_BYTES, _DIGEST_BYTES = 4, 16
# The numbers of the fields: two of the aggregate, and two of each record in it.
_KEYS, _RECORDS, _KEY_INDEX, _DATA = 1, 3, 1, 3


def contents(outer: Content, fields: Fields) -> list[Content]:
    return [outer.part(number, data) for number, (_, data) in enumerate(records_of(outer.body))]


def records_of(aggregate: bytes) -> list[tuple[str, bytes]]:
    """Each one's partition key and data. Raises `ValueError` if the aggregate is damaged."""
    message = aggregate[_MARK_BYTES:-_DIGEST_BYTES]
    if hashlib.md5(message, usedforsecurity=False).digest() != aggregate[-_DIGEST_BYTES:]:
        raise ValueError("the checksum of this KPL aggregate does not match")
    try:
        fields = list(_protobuf_fields(message))
        keys = [value.decode() for number, value in fields if number == _KEYS]
        records = (dict(_protobuf_fields(value)) for number, value in fields if number == _RECORDS)
        found = [(keys[each[_KEY_INDEX]], each[_DATA] + b"") for each in records]
    except (LookupError, TypeError, AttributeError):
        found = []
    if not found:
        raise ValueError("this KPL aggregate holds no records, or is not well formed")
    return found


def _protobuf_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Only whole numbers and bytes occur here, which does not warrant a dependency."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value, at = _varint(message, at)
        if tag & 7 == 0:
            yield tag >> 3, value
        elif tag & 7 == 2 and at + value <= len(message):
            yield tag >> 3, message[at : at + value]
            at += value
        else:
            raise LookupError


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (message[at + place] & 0x7F) << 7 * place
        if message[at + place] < 0x80:
            return value, at + place + 1
    raise LookupError
