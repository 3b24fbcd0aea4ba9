"""Event ids: random ones that can be told from ids a user chose, and derived ones."""

import os
import uuid

# `ctx.emit` replaces a default id with one that is the same on every attempt, and keeps an id that
# the user chose. An id must be a plain `str` and survive `replace()`, so only its text can tell
# the two apart: this process's default ids all hold this part, which leaves them 90 random bits.
_DEFAULT_PART = f"-{os.urandom(4).hex()}"

# Stored in users' dedupe records by way of derived ids: never change it.
_NAMESPACE = uuid.UUID("6f1b7c0e-52d4-4b0a-9a57-0c1e6d3f8a21").bytes

# A UUID's 17th digit has 1 and 0 as its first two bits.
_VARIANTS = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def default_id() -> str:
    text = _uuid_text(os.urandom(16).hex(), "4")
    return text[:23] + _DEFAULT_PART + text[32:]


def default_uuid() -> uuid.UUID:
    return uuid.UUID(default_id())


def is_default(value: object) -> bool:
    return _DEFAULT_PART in str(value)


def derived_id(*parts: str | bytes) -> str:
    """A UUID that depends on `parts` alone."""
    import hashlib  # Loads OpenSSL's digests, which most cold starts never need.

    pieces = [_NAMESPACE]
    for part in parts:
        piece = part.encode("utf-8", "backslashreplace") if isinstance(part, str) else part
        pieces.append(b"%d:%b" % (len(piece), piece))
    return _uuid_text(hashlib.sha256(b"".join(pieces)).hexdigest(), "5")


def _uuid_text(digits: str, version: str) -> str:
    """What `str(UUID(...))` gives, which takes three times as long."""
    variant = _VARIANTS[digits[16]]
    return (
        f"{digits[:8]}-{digits[8:12]}-{version}{digits[13:16]}-{variant}{digits[17:20]}-"
        f"{digits[20:32]}"
    )


def as_uuid(event_id: str) -> uuid.UUID:
    try:
        return uuid.UUID(event_id)
    except ValueError:
        return uuid.UUID(derived_id(event_id))
