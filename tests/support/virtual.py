"""An event loop whose clock jumps to the next timer, so that an hour takes no time.

The clock stands still while a thread of the engine's pool is running. So a plain handler takes no
time, unless it calls this module's `sleep`. Plain providers, which keep their thread between
steps, do not work here.
"""

import asyncio
import functools
import math
import selectors
import threading
import time
from contextlib import contextmanager
from unittest import mock

from eventsource_fn.concurrency import threads

_this_thread = threading.local()


class _Threads:
    """Knows which of the pool's calls are really running, and which are parked on the clock."""

    def __init__(self, loop):
        self._loop = loop
        self._changed = threading.Condition()
        self._running = set()
        self._parked = {}  # each call's alarm
        self._has_ended = False

    @contextmanager
    def watching(self):
        pool = threads._pool
        start, run = pool.start, pool._run

        def watched_start(order):
            with self._changed:
                start(order)
                self._running.add(order[0])

        def watched_run(call, *rest):
            _this_thread.park = functools.partial(self._park, call)
            try:
                run(call, *rest)
            finally:
                del _this_thread.park
                with self._changed:
                    self._running.discard(call)
                    self._changed.notify()

        with mock.patch.multiple(pool, start=watched_start, _run=watched_run):
            try:
                yield
            finally:
                with self._changed:
                    self._has_ended = True
                    for call in list(self._parked):
                        self._wake(call)

    def wait_until_none_runs(self):
        with self._changed:
            is_still = self._changed.wait_for(lambda: not self._running, timeout=30)
        assert is_still, "a thread is blocked on something other than virtual.sleep"

    def _park(self, call, seconds):
        with self._changed:
            if self._has_ended:
                return
            alarm = self._parked[call] = threading.Event()
            if seconds < math.inf:
                self._loop.call_soon_threadsafe(self._loop.call_later, seconds, self._wake, call)
            self._running.discard(call)
            self._changed.notify()
        alarm.wait()

    def _wake(self, call):
        with self._changed:
            if alarm := self._parked.pop(call, None):
                self._running.add(call)
                alarm.set()


def is_on_the_clock():
    """Whether this thread is a plain handler's, under a virtual clock."""
    return hasattr(_this_thread, "park")


def sleep(seconds):
    """A plain handler's `time.sleep`. With `math.inf`, it hangs until the test ends."""
    _this_thread.park(seconds)


def run_on_a_virtual_clock(main):
    now = 1000.0

    class Jumping(selectors.DefaultSelector):
        def select(self, timeout=None):
            nonlocal now
            watched.wait_until_none_runs()
            if ready := super().select(0):  # A thread has returned, or has set its alarm.
                timeout = 0
            assert timeout is not None, "nothing is left that could wake the loop"
            assert now < 1000 + 4 * 3600, "it never ends"
            now += max(timeout, 1e-5)
            return ready

    loop = asyncio.SelectorEventLoop(Jumping())
    watched = _Threads(loop)
    with (
        mock.patch.object(time, "monotonic", lambda: now),
        mock.patch.object(time, "time", lambda: now + 1_800_000_000),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
        watched.watching(),
    ):
        return runner.run(main)


def virtual(test):
    """Runs an async test on that clock."""

    @functools.wraps(test)
    def run(**arguments):
        run_on_a_virtual_clock(test(**arguments))

    return run
