"""Say why a body is no JSON object. What it looks like only chooses the words."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

import msgspec

from ..app.errors import DeserializationError
from ..app.text import one_line
from .content import decode_fields
from .declared import encodings_in, is_known
from .limits import check_depth

_DECODER = "give the App a decoder="
_OR_DECLARE = f"have the producer declare it in a content-encoding header, or {_DECODER}"

_LOOKS = (
    (rb"\x1f\x8b", "gzip", _OR_DECLARE),
    (rb"\x78[\x01\x9c\xda]", "deflate", _OR_DECLARE),
    (rb"\x28\xb5\x2f\xfd", "Zstandard", _DECODER),
    (rb"\xff\xfe|\xfe\xff|\{\x00|\x00\{\x00", "UTF-16", _OR_DECLARE),
    (rb"Obj\x01|\xc3\x01", "Avro", _DECODER),
    (rb"\x00[\x00-\xff]{4}", "Avro or Protobuf in a Schema Registry frame", _DECODER),
    (rb"\x03[\x00\x05][\x00-\xff]{16}", "a record in a Glue Schema Registry frame", _DECODER),
    (rb"\s*<", "XML", _DECODER),
    (rb"H4sI[A-Za-z0-9+/=\r\n]*\Z", "gzip in base64", _OR_DECLARE),
    (rb"[A-Za-z0-9+/_-]{16}[A-Za-z0-9+/_=\r\n-]*\Z", "base64", _OR_DECLARE),
)
_ESCAPES = rb"(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\."


def is_other_json(body: bytes) -> bool:
    try:
        check_depth(body)
        return bytes(msgspec.json.decode(body, type=msgspec.Raw))[:1] != b"{"
    except (ValueError, DeserializationError):
        return False


def why_unreadable(body: bytes, headers: Mapping[str, str]) -> str:
    start = body[:4096].lstrip()
    if start.startswith((b"{", b"[")) and not start.startswith(b"{\0"):
        try:
            check_depth(body)
        except DeserializationError as error:
            return str(error)
        if start.startswith(b"{"):
            return _fault_in_object(body)
    if is_other_json(body):
        return _not_an_object(start)
    if not start:
        return "the body is not JSON: it is empty"
    if unknown := [name for name in encodings_in(headers) if not is_known(name)]:
        return f"the body is not JSON, but declared as {one_line(unknown[0], 40)}: {_DECODER}"
    for pattern, name, advice in _LOOKS:
        if re.match(pattern, body[:4096]):
            return f"the body is not JSON, and looks like {name}: {advice}"
    is_text = start[:64].decode(errors="replace").replace("\n", "").isprintable()
    kind = "other text" if is_text and start[:64].isascii() else "binary, such as Avro or Protobuf"
    return f"the body is not JSON, but {kind}: {_DECODER}"


def _not_an_object(start: bytes) -> str:
    if re.match(rb'\[\s*"[\w.]*S3Pointer"', start):
        return (
            f"the body only points to S3, as the extended client writes it: {_DECODER} to fetch it"
        )
    if re.match(rb'"\s*\{', start):
        return f"the body is JSON inside a JSON string: encode it only once, or {_DECODER}"
    return f"the body is JSON, but not an object, and an event needs a JSON object: {_DECODER}"


def _fault_in_object(body: bytes) -> str:
    try:
        for name, raw in decode_fields(body).items():
            try:
                str(raw, "utf-8")
            except UnicodeDecodeError:
                return (
                    f"the field `{one_line(name)}` is not valid UTF-8: have the producer declare "
                    f"its charset in a content-type header, or {_DECODER}"
                )
        reason = "it is not valid UTF-8"
    except ValueError as error:
        reason = str(error)
    # Python's own parser takes the two things that other producers' write and JSON forbids.
    constants: list[str] = []
    try:
        json.loads(body, parse_constant=constants.append, parse_int=len, parse_float=len)
    except ValueError:
        return f"the body is not JSON: {reason}"
    if constants:
        return f"the body holds {constants[0]}, which JSON does not have: send null, or {_DECODER}"
    if half := next((it[1] for it in re.finditer(_ESCAPES, body) if it[1]), None):
        return (
            f"the body holds {half.decode()}, half of a surrogate pair, as when a producer cuts "
            f"text inside an emoji: mend the producer, or {_DECODER}"
        )
    return f"the body is not JSON: {reason}"
