"""Accept two spellings that msgspec's lax mode refuses: numeric ids and epoch milliseconds."""

from __future__ import annotations

import functools
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import inspect

# Read as seconds, larger numbers lie past the year 9999.
_LAST_EPOCH_SECOND = 253_402_300_799
_EPOCH = datetime.fromtimestamp(0, UTC)

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_type_info = functools.lru_cache(maxsize=1024)(inspect.type_info)


def respell(body: bytes, cls: type) -> bytes:
    """The same JSON with those spellings replaced, wherever `cls` expects them."""
    return _encode(_respell(_decode(body), _type_info(cls), ""))


def _respell(value: Any, info: inspect.Type, name: str) -> Any:
    match info, value:
        case inspect.Metadata(), _:
            return _respell(value, info.type, name)
        case inspect.UnionType(), _:
            if len(kinds := [t for t in info.types if not isinstance(t, inspect.NoneType)]) == 1:
                return _respell(value, kinds[0], name)
        case inspect.StructType() | inspect.DataclassType() | inspect.TypedDictType(), dict():
            for field in info.fields:
                if (key := field.encode_name) in value:
                    value[key] = _respell(value[key], field.type, field.name)
        case inspect.CollectionType(), list():
            return [_respell(item, info.item_type, name.removesuffix("s")) for item in value]
        case inspect.DictType(), dict():
            return {key: _respell(item, info.value_type, "") for key, item in value.items()}
        case inspect.StrType(), int() if not isinstance(value, bool):
            if name == "id" or name.endswith(("_id", "Id")):
                return str(value)
        case inspect.DateTimeType(), int() | Decimal() | str():
            with suppress(ValueError, OverflowError):
                if float(value) > _LAST_EPOCH_SECOND:
                    return _EPOCH + timedelta(milliseconds=float(value))
    return value
