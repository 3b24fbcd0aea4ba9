"""Durations and rates, as users write them."""

from __future__ import annotations

import re
from datetime import timedelta

from .errors import ConfigurationError
from .text import one_line

SECONDS = {"s": 1.0, "m": 60.0, "h": 3600.0, "d": 86_400.0}
_NUMBER = r"(\d{1,9}(?:\.\d+)?)"


def seconds_in(duration: str | timedelta, name: str) -> float:
    """`7d`, `36h`, `30m` or `10s`. Text needs its unit, so that `7` is not taken for seconds."""
    found = re.fullmatch(f"{_NUMBER}([smhd])", str(duration))
    seconds = float(found[1]) * SECONDS[found[2]] if found else 0
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else seconds
    if seconds <= 0:
        raise ConfigurationError(
            f"{name} is a duration such as 7d, 36h, 30m or 10s, not {one_line(str(duration))}"
        )
    return seconds


def per_second(rate: str | float) -> float:
    found = re.fullmatch(f"{_NUMBER}(?:/([smh]))?", str(rate))
    if not found or not float(found[1]):
        raise ConfigurationError(f"a rate is as 5/s, 100/m or 1000/h, not {one_line(str(rate))}")
    return float(found[1]) / SECONDS[found[2] or "s"]


def in_words(seconds: float) -> str:
    unit = next((it for it in "dhm" if seconds >= SECONDS[it]), "s")
    return f"{max(seconds, 0) // SECONDS[unit]:.0f}{unit}"
