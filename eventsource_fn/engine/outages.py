"""Which handlers are down, and which of their waiting events is the next probe."""

from __future__ import annotations

import logging
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable

from ..app.errors import NotYetError, StoreUnreachableError, asked_delay, is_permanent
from ..app.text import describe
from .calls import Call
from .values import HandlerResult, Progress

log = logging.getLogger("eventsource_fn")

FAILURES_IN_A_ROW = 5

# Waiting events come back a second apart. The gate is a little shorter, for those that are early.
_PROBE_SECONDS, _PROBE_GATE = 1.0, 0.8
# The longest that an event waits before it asks again: while few are waiting, and while many are.
_SHORT_WAIT, _LONG_WAIT, _MANY = 4.0, 30.0, 500
_MOST_REMEMBERED = 50_000  # failed events, per handler


class _Outage:
    def __init__(self, since: float, ends: float, is_the_stores: bool) -> None:
        self.since = since  # like `ends`, on time.time(), since messages carry it between processes
        self.ends = ends
        self.is_the_stores = is_the_stores
        self._last_probe = -math.inf
        self._last_event: int | None = None
        self._last_return = -math.inf
        # A round of probes tries each waiting event once.
        self._probed: set[int] = set()
        self._unprobed: set[int] = set()

    def takes_as_probe(self, event: int) -> bool:
        since_last = time.monotonic() - self._last_probe
        # The events that are left in this round may have gone to other workers.
        is_overdue = since_last > self._longest_wait + _PROBE_SECONDS
        if not self._unprobed or is_overdue:
            self._unprobed |= self._probed
            self._probed.clear()
        if event in self._probed or since_last < _PROBE_GATE:
            return False
        if event == self._last_event and len(self._unprobed) > 1 and not is_overdue:
            return False  # The last of one round is not also the first of the next.
        self._last_probe, self._last_event = time.monotonic(), event
        self._unprobed.discard(event)
        self._probed.add(event)
        return True

    def wait_for(self, event: int) -> float:
        """Those that have yet to be tried in this round come back one after another."""
        if event in self._probed and self._unprobed:
            return self._longest_wait
        if event not in self._probed and len(self._unprobed) < _MOST_REMEMBERED:
            self._unprobed.add(event)
        now = time.monotonic()
        comes_back = max(self._last_return, now) + _PROBE_SECONDS
        if comes_back - now >= self._longest_wait:
            return self._longest_wait
        self._last_return = comes_back
        return comes_back - now

    @property
    def _longest_wait(self) -> float:
        return _LONG_WAIT if len(self._probed) + len(self._unprobed) > _MANY else _SHORT_WAIT


class _Health:
    """Calls overlap, so "in a row" goes by when they started, not by when they ended."""

    def __init__(self) -> None:
        self.outage: _Outage | None = None
        self.last_success = -1  # that call's serial number
        self.last_success_started = -math.inf  # on time.monotonic()
        self.streak: list[int] = []  # the serial numbers of the failures since then, one per event
        self.failed: OrderedDict[int, None] = OrderedDict()

    @property
    def last_success_at(self) -> float:
        """On time.time(), as the times are that messages carry."""
        return time.time() - (time.monotonic() - self.last_success_started)


class Outages:
    def __init__(self) -> None:
        self._health: defaultdict[str, _Health] = defaultdict(_Health)
        self._down: dict[str, _Outage] = {}
        self.waiters: dict[Callable[[], None], None] = {}  # called when any handler recovers

    def has_failed(self, name: str, event_id: str) -> bool:
        return hash(event_id) in self._health[name].failed

    def note(self, call: Call, result: HandlerResult, earlier: Progress, limit: float) -> None:
        """`earlier` is what the message has brought along from its last postponement or retry."""
        name, error = result.handler, result.error
        health = self._health[name]
        if error is None:
            if not result.was_deduped or (health.outage and health.outage.is_the_stores):
                self._succeeded(name, health, call)
            return
        is_the_stores = isinstance(error, StoreUnreachableError)
        if (isinstance(error, NotYetError) and not is_the_stores) or is_permanent(error):
            return
        if asked_delay(error) is not None:
            return
        known_since = earlier.down_since.get(name, math.inf)
        if (event := hash(call.decoded.event_id)) not in health.failed and not is_the_stores:
            health.failed[event] = None
            if len(health.failed) > _MOST_REMEMBERED:
                health.failed.popitem(last=False)
            if call.serial >= health.last_success and known_since >= health.last_success_at:
                health.streak = [*health.streak[1 - FAILURES_IN_A_ROW :], call.serial]
        if health.outage:
            return
        # Another process had found it down. Without this, each restart would cost the first
        # few waiting events an attempt.
        is_known = health.last_success_at < known_since < math.inf
        if is_known or is_the_stores or len(health.streak) == FAILURES_IN_A_ROW:
            since = known_since if is_known else time.time()
            health.outage = self._down[name] = _Outage(since, since + limit, is_the_stores)
            log.error(
                "%s is down, so its events wait for up to %g s, and use no attempts: %s",
                *(name, limit, describe(error)),
            )

    def down(self) -> dict[str, float]:
        """The handlers that are down, and since when."""
        for name, outage in list(self._down.items()):
            if time.time() >= outage.ends:
                del self._down[name]
                log.error("%s is still failing at the outage limit, so attempts count again", name)
        return {name: outage.since for name, outage in self._down.items()}

    @property
    def any_down(self) -> bool:
        return bool(self._down)

    def is_failing(self, name: str) -> bool:
        """Down, even past the outage limit. Safe to call from another thread."""
        health = self._health.get(name)
        return bool(health and health.outage)

    def may_be_going_down(self, name: str) -> bool:
        """It has failed on new events since its last success, but not yet on enough of them."""
        health = self._health[name]
        return bool(health.streak) and not health.outage

    def may_retry(self, name: str, event_id: str) -> bool:
        """While the handler is down, only as the probe."""
        return name not in self.down() or self._down[name].takes_as_probe(hash(event_id))

    def wait_for(self, names: Iterable[str], event_id: str) -> float:
        return min((self._down[name].wait_for(hash(event_id)) for name in names), default=0.0)

    def forget(self, name: str, event_id: str) -> None:
        """It has been dead-lettered, so a replay of it counts as a new event."""
        if name in self._health:
            self._health[name].failed.pop(hash(event_id), None)

    def _succeeded(self, name: str, health: _Health, call: Call) -> None:
        if (serial := call.serial) > health.last_success:
            health.last_success, health.last_success_started = serial, call.started
        if health.streak:
            health.streak = [each for each in health.streak if each > serial]
        if health.outage and len(health.streak) < FAILURES_IN_A_ROW:
            since, health.outage = health.outage.since, None
            is_early = self._down.pop(name, None)  # Otherwise the limit has ended the outage.
            level = logging.WARNING if is_early else logging.INFO
            log.log(level, "%s is up again after %.0f s", name, time.time() - since)
            for wake in list(self.waiters):
                wake()
