"""Five-field cron in the platforms' dialects. In AWS's, Sunday is 1 and one day field is `?`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..app.errors import ConfigurationError
from ..app.schedules import ALL_DAYS, ALL_WEEKDAYS, CronFields, Schedule

_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_LAST, _LAST_WEEKDAY = -1000, -1001  # cronsim's values for `L` and `LW`


def to_aws(fields: CronFields) -> str | None:
    """None if no single expression in AWS's dialect matches the same instants."""
    has_days, has_weekdays = fields.days != ALL_DAYS, fields.weekdays != ALL_WEEKDAYS
    is_mixed = not fields.is_plain and len(fields.days if has_days else fields.weekdays) > 1
    if (has_days and has_weekdays) or is_mixed:
        return None
    days = {_LAST: "L", _LAST_WEEKDAY: "LW"}.get(min(fields.days)) or _field(fields.days, 1, 31)
    parts = [
        _field(fields.minutes, 0, 59),
        _field(fields.hours, 0, 23),
        "?" if has_weekdays else days,
        _field(fields.months, 1, 12),
        _weekdays(fields.weekdays) if has_weekdays else "?",
    ]
    return f"cron({' '.join(parts)} *)"


def from_aws(expression: str) -> CronFields | None:
    """None for `rate()`, `at()`, and whatever five-field cron cannot express."""
    match = re.fullmatch(r"cron\(\s*((?:\S+\s+){5})\*\s*\)", expression.strip())
    if not match:
        return None
    minute, hour, day, month, weekday = match[1].upper().split()
    if (day == "?") == (weekday == "?"):
        return None  # AWS demands a `?` in exactly one of the two day fields.
    weekday = re.sub(r"(?<![#/\d])\d", lambda it: str(int(it[0]) - 1), weekday)
    weekday = re.sub(r"^(\d)/", r"\1-6/", "6" if weekday == "L" else weekday)
    try:
        cron = f"{minute} {hour} {day} {month} {weekday}".replace("?", "*")
        return Schedule(cron, "UTC").fields()
    except ConfigurationError:
        return None


def plain_cron(job: str, schedule: Schedule, platform: str) -> str:
    """For a scheduler with no `L`, `#` or Sunday as 7."""
    fields = schedule.fields()
    is_both = len(fields.days) < 31 and len(fields.weekdays) < 7 and not fields.either_day
    if not fields.is_plain or is_both:
        raise ConfigurationError(f"{platform} has no form for '{schedule.cron}', the cron of {job}")
    parts = (fields.minutes, fields.hours, fields.days, fields.months, fields.weekdays)
    spans = zip(parts, (60, 24, 31, 12, 7), strict=True)
    return " ".join("*" if len(it) == n else ",".join(map(str, sorted(it))) for it, n in spans)


def _field(values: Iterable[int], first: int, last: int) -> str:
    ordered = sorted(values)
    if len(ordered) == last - first + 1:
        return "*"
    if len(ordered) > 2:
        step = ordered[1] - ordered[0]
        if step == 1 and ordered[-1] - ordered[0] == len(ordered) - 1:
            return f"{ordered[0]}-{ordered[-1]}"
        if ordered == list(range(ordered[0], last + 1, step)):
            return f"{ordered[0]}/{step}"
    return ",".join(map(str, ordered))


def _weekdays(values: frozenset[Any]) -> str:
    match sorted(values):
        case [(day, nth)]:
            return f"{day + 1}L" if nth == _LAST else f"{day + 1}#{nth}"
        case ordered:
            return ",".join(_WEEKDAYS[day] for day in ordered)
