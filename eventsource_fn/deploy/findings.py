"""What `check` reports, and how a rule says that it could not tell."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from .template import Link, Unknown


class Finding(msgspec.Struct, frozen=True):
    level: Literal["loss", "unchecked", "note"]
    resource: str
    problem: str
    fix: str


class UnresolvedError(Exception):
    """Raised by a rule that needs a value which the template does not hold."""

    def finding(self, resource: str) -> Finding:
        fix = "look at it by hand, or give parameters their values with --parameter KEY=VALUE"
        return Finding("unchecked", resource, str(self), fix)


def known(value: Any, what: str) -> Any:
    if isinstance(value, Unknown):
        raise UnresolvedError(f"{what} comes from {value.why}")
    return value


def number(value: Any, what: str, default: int) -> int:
    try:
        return default if value is None else int(known(value, what))
    except (TypeError, ValueError):
        shown = value.resource if isinstance(value, Link) else value
        raise UnresolvedError(f"{what} is {shown!r}, which is not a number") from None
