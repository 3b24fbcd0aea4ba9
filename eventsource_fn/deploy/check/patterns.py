"""Whether a template's EventBridge rules let through every type that the app handles."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from ...app.manifest import Manifest
from ...app.variables import EMIT_TO
from ..aws import S3_TYPES, bus_types
from ..template.functions import Function
from ..template.triggers import Trigger
from ..template.values import Unknown, dig, first_unknown, listed, scheme_and_location, text_of
from .findings import Finding


def check_patterns(app: Manifest, triggers: list[Trigger]) -> Iterator[Finding]:
    rules = [(it, _types_of(it)) for it in triggers if it.kind == "rule"]
    # A rule for S3's events says nothing about the app's own.
    rules = [it for it in rules if not all(text_of(each) in S3_TYPES for each in it[1] or [""])]
    for trigger, types in rules:
        if unknown := first_unknown(types):
            problem = f"its pattern comes from {unknown.why}"
            yield Finding("unchecked", trigger.name, problem, "look at it by hand")
    missing = [it for it in bus_types(app) if not any(_admits(types, it) for _, types in rules)]
    if rules and missing:
        emits_there = any(
            text_of(it.function.variable(EMIT_TO)).startswith("eventbridge") for it in triggers
        )
        others = {it.kind for it in triggers} - {"rule", "schedule"}
        if any(trigger.via_queue for trigger, _ in rules):
            others.discard("sqs")  # That queue carries only what the rules let through.
        yield Finding(
            "loss" if emits_there or not others else "unchecked",
            rules[0][0].name,
            f"no rule lets {', '.join(missing)} through, which the app handles",
            "add it to the pattern's detail-type, unless it comes by another trigger",
        )


def check_own_events(
    app: Manifest, function: Function, triggers: list[Trigger]
) -> Iterator[Finding]:
    """What the app both emits and handles comes back only by a rule on the bus that it emits to."""
    scheme, bus = scheme_and_location(function.variable(EMIT_TO))
    if scheme != "eventbridge" or not (own := sorted(app.emitted_types & app.handled_types)):
        return
    buses = [
        dig(it.properties, "EventBusName") or "default" for it in triggers if it.kind == "rule"
    ]
    names = {text_of(it).rpartition("/")[2] for it in buses}
    if bus.rpartition("/")[2] not in names:
        yield Finding(
            "unchecked" if first_unknown(buses) else "loss",
            function.name,
            f"it emits {', '.join(own)} to the bus {bus}, where no rule brings that back",
            "add a rule with that EventBusName",
        )


def _types_of(trigger: Trigger) -> list[Any]:
    pattern = dig(trigger.properties, "Pattern") or dig(trigger.properties, "EventPattern")
    with suppress(ValueError, RecursionError):
        pattern = json.loads(pattern) if isinstance(pattern, str) else pattern
    return listed(dig(pattern, "detail-type"))


def _admits(types: list[Any], name: str) -> bool:
    def matches(matcher: Any) -> bool:
        match matcher:
            case {"prefix": str(start)}:
                return name.startswith(start)
            case {"suffix": str(end)}:
                return name.endswith(end)
            case {"anything-but": dict() as inner}:
                return not any(matches({k: it}) for k, v in inner.items() for it in listed(v))
            case {"anything-but": others}:
                return name not in listed(others)
            case {"exists": exists}:
                return text_of(exists) == "true"
            case {"prefix": {"equals-ignore-case": str(start)}}:
                return name.lower().startswith(start.lower())
            case {"suffix": {"equals-ignore-case": str(end)}}:
                return name.lower().endswith(end.lower())
            case {"wildcard": str(pattern)}:
                return fnmatchcase(name, pattern)
            case {"equals-ignore-case": str(text)}:
                return name.lower() == text.lower()
        return isinstance(matcher, Unknown) or matcher == name

    return not types or any(map(matches, types))
