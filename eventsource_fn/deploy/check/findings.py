"""What `check` reports."""

from __future__ import annotations

from typing import Literal

import msgspec

from ..template.values import UnresolvedError

# What follows when a function cannot use its store for progress. No event is lost by it.
WITHOUT_PROGRESS = "a redelivery also runs the handlers that have succeeded"


class Finding(msgspec.Struct, frozen=True):
    level: Literal["loss", "unchecked", "note"]
    resource: str
    problem: str
    fix: str


def unresolved(resource: str, error: UnresolvedError) -> Finding:
    fix = "look at it by hand, or give parameters their values with --parameter KEY=VALUE"
    return Finding("unchecked", resource, str(error), fix)
