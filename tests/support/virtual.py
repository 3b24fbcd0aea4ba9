"""An event loop whose clock jumps to the next timer, so that an hour takes no time."""

import asyncio
import functools
import selectors
import time
from unittest import mock


def run_on_a_virtual_clock(main):
    """For async handlers only: nothing tells this loop to wait for a thread."""
    now = 1000.0

    class Jumping(selectors.DefaultSelector):
        def select(self, timeout=None):
            nonlocal now
            assert timeout is not None, "nothing is left that could wake the loop"
            assert now < 1000 + 4 * 3600, "it never ends"
            now += max(timeout, 1e-5)
            return super().select(0)

    with (
        mock.patch.object(time, "monotonic", lambda: now),
        mock.patch.object(time, "time", lambda: now + 1_800_000_000),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Jumping())) as runner,
    ):
        return runner.run(main)


def virtual(test):
    """Runs an async test on that clock."""

    @functools.wraps(test)
    def run(**arguments):
        run_on_a_virtual_clock(test(**arguments))

    return run
