"""Hand pydantic's classes to pydantic, as whole events or as fields of others."""

from __future__ import annotations

from typing import Any

import msgspec

from ..app.models import is_pydantic

_MASK = b'"**********"'


def to_json(value: Any) -> bytes:
    cls = type(value)
    if not is_pydantic(cls):
        return _encode(value)
    body: bytes = cls.__pydantic_serializer__.to_json(value, by_alias=True, round_trip=True)
    if _MASK in body and from_json(cls, body) != value:
        raise ValueError(f"a secret of {cls.__name__} would be sent as stars: give it a serializer")
    return body


def from_json(cls: Any, body: bytes) -> Any:
    try:
        return cls.__pydantic_validator__.validate_json(body)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        # Not its own text, which quotes the input, and would copy personal data into the logs.
        faults = (
            f"{'.'.join(map(str, it['loc'])) or cls.__name__}: {it['msg']}" for it in error.errors()
        )
        raise ValueError("; ".join(faults)) from None


def encode_field(value: object) -> msgspec.Raw:
    if not is_pydantic(type(value)):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return msgspec.Raw(to_json(value))


_encode = msgspec.json.Encoder(enc_hook=encode_field).encode


def decode_field(cls: type, value: object) -> object:
    return from_json(cls, msgspec.json.encode(value)) if is_pydantic(cls) else value
