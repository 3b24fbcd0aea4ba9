"""Keep a key's state from ending on an old event when only some of its messages have progress.

A crash, or a store that was away, can leave an earlier message to run again from the start. The
later messages of its key must then run again too, whatever their progress says.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable

from ..app.handlers import Handler

_MOST_REMEMBERED = 50_000


class Repeats:
    def __init__(self) -> None:
        self._arrived: OrderedDict[Hashable, float] = OrderedDict()  # in epoch seconds

    def note(self, key: Hashable, handlers: Iterable[Handler]) -> None:
        """These handlers are about to run for a message that may have been delivered before."""
        arrived, now = self._arrived, time.time()
        for handler in handlers:
            for line in ((key, handler.lane), (key, handler.lane, handler.name)):
                arrived[line] = now
                arrived.move_to_end(line)
        while len(arrived) > _MOST_REMEMBERED:
            arrived.popitem(last=False)

    def is_outdated(self, key: Hashable, handler: Handler, saved_at: float) -> bool:
        """Whether such a message has come since the handler's success on a later one was saved."""
        # A batch may be ahead of the rest of its lane, so it goes by its own calls alone.
        line = (key, handler.lane, handler.name) if handler.batch else (key, handler.lane)
        return 0 < saved_at < self._arrived.get(line, 0)
