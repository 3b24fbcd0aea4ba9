"""How far a partition may be committed while its records finish out of order."""

from collections import deque
from collections.abc import Iterable

from ...delivery.values import Delivery

# A partition pauses at either bound. The first is half a worker's hand, which leaves the other
# partitions room while the records of one wait.
_MOST_OPEN = 5_000
MOST_UNCOMMITTED = 20_000

PREFETCH = 2_000  # No other worker could have a partition's records, so many are read ahead.


class Offsets:
    def __init__(self, finished: Iterable[int] = (), read_until: int = 0) -> None:
        """The two say how far the partition's last owner had got beyond its commit."""
        self._finished_before, self._read_before = set(finished), read_until
        self.open: dict[int, Delivery] = {}
        self.committable: int | None = None
        self.unreadable_until = 0.0  # on time.monotonic()
        self._delivered: deque[int] = deque()  # as they came: logs have gaps

    @property
    def is_full(self) -> bool:
        return len(self.open) >= _MOST_OPEN or len(self._delivered) >= MOST_UNCOMMITTED

    @property
    def next_unread(self) -> int | None:
        """None if nothing has been read since the partition was assigned."""
        return self._delivered[-1] + 1 if self._delivered else self.committable

    @property
    def read_until(self) -> int:
        return max(self.next_unread or 0, self._read_before)

    @property
    def finished(self) -> set[int]:
        """Those that the commit does not cover, since an earlier record is unfinished."""
        return self._finished_before.union(self._delivered) - self.open.keys()

    def deliver(self, offset: int, delivery: Delivery) -> bool:
        """False if it has been finished before."""
        self.open[offset] = delivery
        self._delivered.append(offset)
        delivery.may_be_redelivered = offset < self._read_before
        if offset in self._finished_before:
            self._finished_before.remove(offset)
            self.finish(offset)
        return offset in self.open

    def finish(self, offset: int) -> None:
        self.open.pop(offset, None)
        delivered = self._delivered
        while delivered and delivered[0] not in self.open:
            self.committable = delivered.popleft() + 1

    def jump_to(self, offset: int) -> None:
        """Reading goes on there: the records in between no longer exist."""
        if self.open and offset > self._delivered[-1]:
            self._delivered.append(offset - 1)
        else:
            self.open, self._delivered, self.committable = {}, deque(), offset
            self._finished_before.clear()
