"""Fire a job's ticks on time."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...app.schedules import Schedule

log = logging.getLogger("eventsource_fn")

# A timer does not notice that the machine slept or its clock was set, so look again this often.
_LONGEST_SLEEP = 30.0


class WallClock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


async def keep_schedule(
    name: str,
    schedule: Schedule,
    fire: Callable[[str, datetime], Awaitable[None]],
    announce: Callable[[str, datetime], object],
    clock: WallClock,
) -> None:
    """Runs until cancelled. `fire` returns when the tick has had its last attempt."""
    # Each tick is counted from the one before, never from the clock, so none fires twice.
    due = schedule.after(clock.now())
    while True:
        announce(name, due.astimezone(schedule.zone))
        while (left := (due - clock.now()).total_seconds()) > 0:
            await clock.sleep(min(left, _LONGEST_SLEEP))
        latest = schedule.latest(max(clock.now(), due))
        if latest > due:
            log.warning(
                "%s is late: its ticks from %s to before %s are left out", name, due, latest
            )
        await fire(name, latest)
        due = schedule.after(latest)
