"""Undo the compression and the encodings that a message's headers declare."""

from __future__ import annotations

import binascii
import codecs
import gzip
import io
import re
import zlib
from collections.abc import Mapping

from ..app.errors import DeserializationError
from ..app.text import one_line
from .content import header, unquoted
from .limits import MAX_BYTES

_MOST_STEPS = 4
_PACKINGS = ("gzip", "x-gzip", "deflate", "base64")
# Not every name that Python knows: some of its codecs are no character sets, and take very long.
_CHARSETS = r"utf-?(16|32)(-?[bl]e)?|(iso-8859-|latin-?|windows-|cp)\d+|shift_jis|euc-[jk][pr]|gbk"


def encodings_in(headers: Mapping[str, str]) -> list[str]:
    """In the order in which they are to be undone."""
    names = (_header(headers, "encoding") or "").split(",")
    charset = re.search(r'charset="?([\w-]+)', _header(headers, "type") or "")
    steps = [name.strip() for name in reversed(names)] + ([charset[1]] if charset else [])
    plain = ("", "identity", "binary", "utf-8", "utf8", "us-ascii")
    return [name for name in dict.fromkeys(steps) if name not in plain][:_MOST_STEPS]


def undo_encodings(body: bytes, headers: Mapping[str, str], room: int) -> bytes:
    """It stops at one that it does not know, which an app's decoder may."""
    for name in encodings_in(headers):
        if not is_known(name):
            break
        if name in _PACKINGS and re.match(rb'\s*[{\["]', body):
            continue  # A platform may undo it and leave the header.
        try:
            body = _undo(name, body, room)
        except (OSError, EOFError, ValueError, LookupError, zlib.error) as error:
            raise DeserializationError(
                f"the body is not JSON, and not {name} as declared: {one_line(str(error))}"
            ) from None
        if len(body) > room:
            raise DeserializationError(
                f"the message is larger than {MAX_BYTES >> 20} MiB once it is decompressed"
            )
    return body


def is_known(name: str) -> bool:
    return name in _PACKINGS or bool(re.fullmatch(_CHARSETS, name))


def _undo(name: str, body: bytes, room: int) -> bytes:
    if name.endswith("gzip"):
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(room + 1)
    if name == "deflate":
        stream = zlib.decompressobj()
        if len(data := stream.decompress(body, room + 1)) <= room and not stream.eof:
            raise EOFError("it is cut short")
        return data
    if name == "base64":
        return binascii.a2b_base64(b"".join(body.splitlines()), strict_mode=True)
    return codecs.decode(body, name).encode()


def _header(headers: Mapping[str, str], word: str) -> str | None:
    names = f"content-{word}", f"content_{word}", f"content{word.title()}", f"Content{word.title()}"
    found = (header(headers, name) for name in names)
    return (unquoted(next(filter(None, found), None)) or "").lower()
