"""Read a time that is given as a number, whose unit nobody has named."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec

_EPOCH = datetime.fromtimestamp(0, UTC)
# In seconds. The first unit is taken that gives a year from 1653 to 2286, or else the first or
# the last day of the calendar, which programs write for "unknown" and "never".
_SPANS = (
    (-(10**10), 10**10),
    (-62_135_596_800, -62_135_510_400),
    (253_402_128_000, 253_402_300_800),
)
_UNITS = (1, 10**3, 10**6, 10**9)


def from_number(value: int | float | Decimal | str) -> datetime | None:
    """None for text that is no number. Raises `ValueError` where it would have to guess."""
    try:
        number = Decimal(value)
    except ArithmeticError:
        return None
    if _may_be_a_date(str(value), isinstance(value, str)):
        raise ValueError(f"{value} may be a date or a count from 1970; write it as RFC 3339")
    if number.is_finite() and number.adjusted() < 25:
        for seconds in (number / unit for unit in _UNITS):
            if any(first <= seconds < end for first, end in _SPANS):
                with suppress(OverflowError):
                    return _EPOCH + timedelta(microseconds=round(seconds * 10**6))
    raise ValueError("the number is too large for a time")


def read_time(value: object) -> datetime | None:
    """A datetime, a number, or text; with no offset it is in UTC."""
    try:
        if isinstance(value, str) and ":" in value:
            value = msgspec.convert(value, datetime)
        elif isinstance(value, int | float | str) and not isinstance(value, bool):
            value = from_number(value)
    except ValueError:
        return None
    if not isinstance(value, datetime):
        return None
    return value if value.tzinfo else value.replace(tzinfo=UTC)


def first_time(*values: object) -> datetime:
    """The first that reads as one, else now."""
    for value in values:
        if value and (moment := read_time(value)):
            return moment
    return datetime.now(UTC)


def _may_be_a_date(digits: str, is_text: bool) -> bool:
    """As in 20260301 or 20260301100000. As text, a year alone or with its month counts too."""
    lengths = (4, 6, 8, 12, 14) if is_text else (8, 14)
    if len(digits) not in lengths or not digits.isdecimal() or not "1900" <= digits[:4] <= "2100":
        return False
    month, day, *rest = [*(int(digits[at : at + 2]) for at in range(4, len(digits), 2)), 1, 1]
    return 1 <= month <= 12 and 1 <= day <= 31 and max(rest, default=0) < 60
