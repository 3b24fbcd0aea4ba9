"""How far a partition may be committed while its records finish out of order."""

from collections import deque

from ...engine.values import Delivery

# A partition pauses at either bound, which keeps memory flat while one key fails.
_MOST_OPEN = 1_000
_MOST_UNCOMMITTED = 20_000

# Over all partitions: several may be full of waiting records while the others go on.
CAPACITY = 10 * _MOST_OPEN


class Offsets:
    def __init__(self) -> None:
        self.open: dict[int, Delivery] = {}
        self.committable: int | None = None
        self.unreadable_until = 0.0  # on time.monotonic()
        self._delivered: deque[int] = deque()  # as they came: logs have gaps

    @property
    def is_full(self) -> bool:
        return len(self.open) >= _MOST_OPEN or len(self._delivered) >= _MOST_UNCOMMITTED

    @property
    def next_unread(self) -> int | None:
        """None if nothing has been read since the partition was assigned."""
        return self._delivered[-1] + 1 if self._delivered else self.committable

    def deliver(self, offset: int, delivery: Delivery) -> None:
        self.open[offset] = delivery
        self._delivered.append(offset)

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
