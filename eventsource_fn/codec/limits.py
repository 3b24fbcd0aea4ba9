"""The largest and the deepest message that is decoded."""

import re
from itertools import accumulate

from ..app.errors import DeserializationError

# Above every supported platform's own limit; the highest, Service Bus Premium's, is 100 MB.
MAX_BYTES = 128 * 2**20
MAX_DEPTH = 128

# Valid JSON of at most this size cannot be too deep, so it needs no check.
SAFE_BYTES = 2 * MAX_DEPTH

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_limits(body: bytes) -> None:
    if len(body) > MAX_BYTES:
        raise DeserializationError(f"the message is larger than {MAX_BYTES >> 20} MiB")
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH and _is_too_deep(body):
        raise DeserializationError(f"the message is nested deeper than {MAX_DEPTH} levels")


def _is_too_deep(body: bytes) -> bool:
    # Parsers give up at a depth that differs between Python versions and call stacks.
    outside_strings = b"".join(re.sub(rb"\\.", b"", body).split(b'"')[::2])
    steps = memoryview(outside_strings.translate(_STEPS, _NOT_BRACKETS)).cast("b")
    return any(map(MAX_DEPTH.__lt__, accumulate(steps)))
