"""Whether a handler is down."""

from __future__ import annotations

import logging
import math
import time
from collections import OrderedDict

from ..app.text import describe
from .decide import CallResult, Condition, Reason

log = logging.getLogger("eventsource_fn")

FAILURES_IN_A_ROW = 5
_MOST_REMEMBERED = 50_000  # failed events


class OutageDetector:
    """Calls overlap, so "in a row" goes by when they started, not by when they ended."""

    def __init__(self, handler: str) -> None:
        self._handler = handler
        self.down_since: float | None = None  # in epoch seconds, since messages carry it along
        self._waited_until = 0.0  # when the outage limit is reached; 0 from then on
        self._is_store_down = False
        self._last_success = -1  # that run's serial number
        self._last_success_started = -math.inf  # on time.monotonic()
        self._streak: list[int] = []  # the serial numbers of the failures since then, one per event
        self._failed_events: OrderedDict[int, None] = OrderedDict()

    @property
    def condition(self) -> Condition:
        if self.down_since is None:
            return Condition.FAILING if self._streak else Condition.UP
        if self._waited_until and time.time() >= self._waited_until:
            self._waited_until = 0
            text = "%s is still failing at the outage limit, so attempts count again"
            log.error(text, self._handler)
        return Condition.DOWN if self._waited_until else Condition.UP

    def succeeded(self, serial: int, started: float, was_deduped: bool) -> bool:
        """Whether that has ended an outage."""
        if was_deduped and not self._is_store_down:
            return False
        if serial > self._last_success:
            self._last_success, self._last_success_started = serial, started
        if self._streak:
            self._streak = [each for each in self._streak if each > serial]
        if self.down_since is None or len(self._streak) == FAILURES_IN_A_ROW:
            return False
        level = logging.WARNING if self._waited_until else logging.INFO
        log.log(level, "%s is up again after %.0f s", self._handler, time.time() - self.down_since)
        self.down_since, self._is_store_down = None, False
        return True

    def failed(
        self, event_id: str, serial: int, result: CallResult, known_since: float, limit: float
    ) -> bool:
        """Whether it is the event's first failure here.

        `known_since` is since when the message's progress says that the handler is down.
        """
        is_store_down = result.obstacle is Reason.STORE
        last_success_at = time.time() - (time.monotonic() - self._last_success_started)
        if is_first := hash(event_id) not in self._failed_events and not is_store_down:
            self._failed_events[hash(event_id)] = None
            if len(self._failed_events) > _MOST_REMEMBERED:
                self._failed_events.popitem(last=False)
            if serial >= self._last_success and known_since >= last_success_at:
                self._streak = [*self._streak[1 - FAILURES_IN_A_ROW :], serial]
        # Another process had found it down. Without this, each restart would cost the first
        # few waiting events an attempt.
        is_known = last_success_at < known_since < math.inf
        is_down = is_known or is_store_down or len(self._streak) == FAILURES_IN_A_ROW
        if is_down and self.down_since is None and result.error is not None:
            self.down_since = known_since if is_known else time.time()
            self._waited_until, self._is_store_down = self.down_since + limit, is_store_down
            text = "%s is down, so its events wait for up to %g s, and use no attempts: %s"
            log.error(text, self._handler, limit, describe(result.error))
        return is_first

    def forget(self, event_id: str) -> None:
        """It has been dead-lettered, so a replay of it counts as a new event."""
        self._failed_events.pop(hash(event_id), None)
