"""The list of records in which S3, MinIO and Lambda's triggers send theirs."""

from __future__ import annotations

import msgspec
from msgspec import Raw

from ..content import Content, Fields, decode_fields, text_of

_KEYS = {"Records", "EventName", "Key"}  # MinIO adds the last two.


def contents(outer: Content, fields: Fields) -> list[Content] | None:
    if not fields.keys() <= _KEYS:
        return None
    try:
        records = msgspec.json.decode(fields["Records"], type=list[Raw])
        sources = {text_of(decode_fields(each), "eventSource", "EventSource") for each in records}
    except msgspec.ValidationError:
        return None
    if not all(each and (each.startswith("aws:") or each.endswith(":s3")) for each in sources):
        return None
    return [outer.part(number, bytes(each)) for number, each in enumerate(records)]
