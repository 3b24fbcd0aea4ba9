"""Event ids: random ones that can be told from ids a user chose, and derived ones."""

import os
import uuid

# Default ids hold this, which is how `ctx.emit` knows that it may replace one.
# It leaves 90 random bits in each id.
DEFAULT_MARK = f"-{os.urandom(4).hex()}"

# Stored in users' dedupe records by way of derived ids: never change it.
_NAMESPACE = uuid.UUID("6f1b7c0e-52d4-4b0a-9a57-0c1e6d3f8a21")


def default_id() -> str:
    text = str(uuid.uuid4())
    return text[:23] + DEFAULT_MARK + text[32:]


def default_uuid() -> uuid.UUID:
    return uuid.UUID(default_id())


def is_default(value: object) -> bool:
    return DEFAULT_MARK in str(value)


def derived_id(*parts: str | bytes) -> str:
    """A UUID that depends on `parts` alone."""
    import hashlib  # Loads OpenSSL's digests, which most cold starts never need.

    digest = hashlib.sha256(_NAMESPACE.bytes)
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return str(uuid.UUID(bytes=digest.digest()[:16], version=5))
