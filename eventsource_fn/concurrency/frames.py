"""A traceback keeps every local variable of its frames alive. This bounds how many are kept."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

_MOST_KINDS = 1_000


class FirstTracebacks:
    """Of the failures that are alike, only the first keeps its traceback once it is logged.

    Clearing the frames instead would also close any live coroutine that the error came through.
    """

    def __init__(self) -> None:
        self._first: dict[int, int] = {}  # the id of each kind's first error

    def trim(self, handler: str, error: Exception) -> None:
        places = ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
        kind = hash((handler, type(error), *places))
        if len(self._first) < _MOST_KINDS:
            self._first.setdefault(kind, id(error))
        if self._first.get(kind) != id(error):
            forget_frames(error)


def forget_frames(error: BaseException) -> None:
    for each in _with_related(error):
        BaseException.with_traceback(each, None)


def forget_locals(error: BaseException) -> None:
    """The traceback stays. Only from Python 3.13 on does this leave live coroutines alone."""
    if sys.version_info >= (3, 13):
        for each in _with_related(error):
            traceback.clear_frames(each.__traceback__)


def _with_related(error: BaseException) -> Iterator[BaseException]:
    """Its causes too, and the errors that it groups."""
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += (it for it in (each.__cause__, each.__context__) if it is not None)
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def is_from_the_debugger(error: BaseException) -> bool:
    """Quitting pdb raises `BdbQuit` in the code under it, or from Python 3.14 on `SystemExit`."""
    if not isinstance(error, SystemExit):
        return (type(error).__module__, type(error).__name__) == ("bdb", "BdbQuit")
    return is_in_the_debugger(frame for frame, _ in traceback.walk_tb(error.__traceback__))


def is_in_the_debugger(frames: Iterable[FrameType]) -> bool:
    return any(frame.f_globals.get("__name__") == "pdb" for frame in frames)
