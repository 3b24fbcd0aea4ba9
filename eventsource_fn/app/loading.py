"""Shorten a cold start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For the package's import. Nearly all that this makes is there to stay, and yet Python's
    garbage collector would spend a tenth of the time looking through it.

    Not for anything that is repeated: it resets the collector's counts, so none would ever run.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled and not gc.get_freeze_count():
            # This makes it all old at once. Otherwise, the next collections would catch up.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
