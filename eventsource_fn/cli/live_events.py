"""Events from a terminal or an open pipe, each as it arrives."""

from __future__ import annotations

import codecs
import os
import queue
import select
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import IO

from ..app.errors import ConfigurationError
from ..concurrency.frames import is_in_the_debugger
from ..concurrency.threads import in_thread
from .events_file import Reader

_STDIN = 0
_CHUNK = 2**16
# A pipe that keeps us waiting for more seconds than this in all is a live feed, not a piped file.
_PATIENCE = 0.5
_MOST_AHEAD = 500


def is_open(spool: IO[bytes]) -> bool:
    """Whether standard input is a live feed. What was read to find that out is left in `spool`."""
    waited = 0.0
    while not os.isatty(_STDIN):
        began = time.monotonic()
        is_ready = select.select([_STDIN], [], [], max(_PATIENCE - waited, 0))[0]
        waited += time.monotonic() - began
        if not is_ready:
            break
        if not spool.write(os.read(_STDIN, _CHUNK)):
            spool.seek(0)
            return False
    spool.seek(0)
    return True


def may_be_open() -> bool:
    return os.name == "posix" and not stat.S_ISREG(os.fstat(_STDIN).st_mode)


class LiveEvents:
    """A line that is no JSON is reported and left out, since a typo should not end the run."""

    def __init__(self, spool: IO[bytes], complain: Callable[[str], object]) -> None:
        self.errors = 0
        self._spool = spool
        self._complain = complain
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
        self._bodies: queue.Queue[bytes | None] = queue.Queue(_MOST_AHEAD)
        self._is_closed = self._has_ended = False
        threading.Thread(target=self._read_all, daemon=True).start()

    async def next(self) -> list[bytes]:
        """Empty once the input has ended."""
        bodies = [] if self._has_ended else [await in_thread(self._bodies.get)]
        bodies += [self._bodies.get() for _ in range(self._bodies.qsize())]
        self._has_ended |= None in bodies
        return [body for body in bodies if body is not None]

    def _read_all(self) -> None:
        reader = Reader(self._read, "standard input", "That line is left out.")
        try:
            while True:
                try:
                    for body in reader.values():
                        self._bodies.put(body)
                    return
                except ConfigurationError as error:
                    self.errors += 1
                    self._complain(f"error: {error}")
                    reader.skip_the_line()
        finally:
            self._bodies.put(None)

    def _read(self, size: int) -> str:
        """What is there, but at least something, unless the input has ended."""
        text = ""
        while not text or (len(text) < size and select.select([_STDIN], [], [], 0.002)[0]):
            if self._is_closed or not (data := self._spool.read(size) or _read_stdin(size)):
                self._is_closed = True  # A terminal can be read again after Ctrl-D.
                break
            text += self._decode(data)
        return text


def _read_stdin(size: int) -> bytes:
    """While pdb is on, standard input is its own."""
    while select.select([_STDIN], [], [])[0] and "pdb" in sys.modules:
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        if is_in_the_debugger(frame for stack in stacks for frame, _ in stack):
            time.sleep(0.1)
        elif select.select([_STDIN], [], [], 0)[0]:
            break
    return os.read(_STDIN, size)
