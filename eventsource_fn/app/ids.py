"""Event ids: random ones that can be told from ids a user chose, and derived ones."""

import os
import uuid

# `ctx.emit` replaces a default id with one that is the same on every attempt, and keeps an id that
# the user chose. An id must be a plain `str` and survive `replace()`, so only its text can tell
# the two apart: this process's default ids all hold this part, which leaves them 90 random bits.
_DEFAULT_PART = f"-{os.urandom(4).hex()}"

# Stored in users' dedupe records by way of derived ids: never change it.
_NAMESPACE = uuid.UUID("6f1b7c0e-52d4-4b0a-9a57-0c1e6d3f8a21")


def default_id() -> str:
    text = str(uuid.uuid4())
    return text[:23] + _DEFAULT_PART + text[32:]


def default_uuid() -> uuid.UUID:
    return uuid.UUID(default_id())


def is_default(value: object) -> bool:
    return _DEFAULT_PART in str(value)


def derived_id(*parts: str | bytes) -> str:
    """A UUID that depends on `parts` alone."""
    import hashlib  # Loads OpenSSL's digests, which most cold starts never need.

    digest = hashlib.sha256(_NAMESPACE.bytes)
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return str(uuid.UUID(bytes=digest.digest()[:16], version=5))


def as_uuid(event_id: str) -> uuid.UUID:
    try:
        return uuid.UUID(event_id)
    except ValueError:
        return uuid.UUID(derived_id(event_id))
