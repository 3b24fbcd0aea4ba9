"""The binary form in which FastStream writes headers and a body to Redis."""

from __future__ import annotations

import io

from msgspec.structs import replace

from ..content import Content, Fields
from .cloudevents import with_headers


def contents(outer: Content, fields: Fields) -> list[Content]:
    stream = io.BytesIO(outer.body)

    def take(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise ValueError("FastStream's headers are cut short")
        return data

    def number(size: int) -> int:
        return int.from_bytes(take(size))

    stream.seek(8)
    if (version := number(2)) != 1:
        raise ValueError(f"version {version} of FastStream's format is not known")
    headers_at, body_at = number(4), number(4)
    stream.seek(headers_at)
    headers = {take(number(2)).decode(): take(number(2)).decode() for _ in range(number(2))}
    return [with_headers(replace(outer, body=outer.body[body_at:]), headers)]
