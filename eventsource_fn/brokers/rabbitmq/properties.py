"""Message properties in and out of pamqp, which is stricter about them than RabbitMQ is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pamqp import decode
from pamqp.commands import Basic

from ...app.text import clip
from ..letters import as_text
from . import wire

_LARGEST_FLOAT32 = 3.4e38
_FRAME_OVERHEAD = 20

Decoded = tuple[int, Any]


def properties_for(parcel: wire.AmqpMessage) -> Any:
    headers = _writable(parcel.headers)
    copied = wire.properties_of(parcel)
    return Basic.Properties(
        headers=headers, delivery_mode=2, expiration=parcel.expiration, **copied
    )


def fits(parcel: wire.AmqpMessage, channel: Any) -> bool:
    """Properties must fit one frame, or the broker closes the connection."""
    most = channel.connection.connection_tune.frame_max
    return bool(len(properties_for(parcel).marshal()) + _FRAME_OVERHEAD <= most)


def tolerate_odd_properties() -> None:
    """One binary id or far-off timestamp would end the connection at each redelivery, and so
    block its queue. pamqp has no hook for this; what it could decode before is unchanged.
    """
    for kind, fallback in (
        ("shortstr", _odd_text),
        ("timestamp", _odd_time),
        ("table", _odd_table),
    ):
        decode.METHODS[kind] = _with_fallback(decode.METHODS[kind], fallback)


def _with_fallback(
    strict: Callable[[bytes], Decoded], fallback: Callable[[bytes], Decoded]
) -> Callable[[bytes], Decoded]:
    def tolerant(data: bytes) -> Decoded:
        try:
            return strict(data)
        except (ValueError, OverflowError, OSError):
            return fallback(data)

    return tolerant


def _odd_text(data: bytes) -> Decoded:
    return data[0] + 1, clip(as_text(data[1 : data[0] + 1]), 255)


def _odd_time(data: bytes) -> Decoded:
    return 8, None


def _odd_table(data: bytes) -> Decoded:
    end = 4 + int.from_bytes(data[:4])
    return end, {"x-undecodable-headers": data[4:end]}


def _writable(value: Any) -> Any:
    """pamqp reads some header values that it cannot write."""
    match value:
        case dict():
            return {key: _writable(item) for key, item in value.items()}
        case list():
            return [_writable(item) for item in value]
        case bytes():
            return bytearray(value)
        case float() if abs(value) > _LARGEST_FLOAT32:
            return repr(value)
    return value
