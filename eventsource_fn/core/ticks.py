"""Find the job and the instant that a platform's scheduler means."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

import msgspec

from .errors import NoHandlerError
from .events import Tick, tick_of, wire_name
from .handlers import Handler
from .text import line

# How early a platform's scheduler may fire, or its clock be.
EARLY = timedelta(seconds=5)


class TickRequest(msgspec.Struct, tag=wire_name(Tick), tag_field="event_type"):
    """A tick on the wire. A scheduler that can only send a fixed text leaves the instant out."""

    job: str
    scheduled_at: datetime | None = None


def find_tick(
    jobs: Mapping[str, Handler], name: str, instant: datetime | None, sent_at: datetime
) -> tuple[Handler, Tick]:
    job = jobs.get(name)
    if job is None or job.schedule is None:
        raise NoHandlerError(
            f"no job is named {line(name)}; this app has {', '.join(jobs) or 'none'}"
        )
    if instant is None:
        instant = job.schedule.latest(sent_at + EARLY)
    instant = instant.replace(tzinfo=instant.tzinfo or UTC, microsecond=0)
    return job, tick_of(name, instant.astimezone(job.schedule.zone))


def job_of_schedule(jobs: Mapping[str, Handler], schedule_name: str, instant: datetime) -> str:
    """The job that the schedule is named after, or else the only one that is due at `instant`."""
    schedule_name = schedule_name.rpartition("/")[2]
    if named := job_named_in(jobs, schedule_name):
        return named
    due = [n for n, job in jobs.items() if job.schedule and job.schedule.latest(instant) == instant]
    if len(due) != 1:
        raise NoHandlerError(
            f"cannot tell which job the schedule '{line(schedule_name)}' is for: "
            f"put one of {', '.join(jobs) or 'the jobs, of which this app has none,'} in its name"
        )
    return due[0]


def job_named_in(jobs: Mapping[str, Handler], text: str) -> str | None:
    """`expire_carts` is in `prod-ExpireCarts-X1`."""
    return max((name for name in jobs if _letters(name) in _letters(text)), key=len, default=None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
