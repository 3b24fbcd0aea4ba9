"""An assigned partition. Kafka counts no deliveries, so commits' metadata says what happened."""

from __future__ import annotations

import time
import zlib
from contextlib import suppress

import msgspec

from ...delivery.values import SUSPECT_CRASHES, Delivery
from .offsets import MOST_UNCOMMITTED, Offsets

# After repeated crashes, records run alone until so many have finished and so long has passed.
_SUSPECTS, _SUSPECT_SECONDS = 100, 10.0
_MOST_OFFSETS, _MOST_BITMAP_BYTES = 20, 450  # Event Hubs keeps 1,024 bytes of metadata.


class _Note(msgspec.Struct, omit_defaults=True):
    owner: str = ""  # the worker that has the partition, until it leaves
    running_alone: int | None = None
    crashes: int = 0  # earlier owners that died before they had got clear of this offset
    died_alone: tuple[int, ...] = ()  # the offsets that they were running alone
    read_until: int = 0  # Records before this offset may have progress in the store.
    finished: bytes = b""  # a compressed bitmap of the records from the committed offset on


class Partition(Offsets):
    def __init__(self, start: int, metadata: str, alive: set[str], end: int) -> None:
        note = _Note()
        with suppress(ValueError):  # It may be another program's.
            note = msgspec.json.decode(metadata or "", type=_Note)
        # An owner that is still in the group did leave, but the rebalance refused its commit.
        has_died = bool(note.owner) and note.owner not in alive
        # An owner that has not left has not said how far it had read.
        read_until = min(end, start + MOST_UNCOMMITTED) if note.owner else note.read_until
        super().__init__(_offsets_in(note.finished, start), read_until)
        self.committable = start
        self.committed: tuple[int, str] | None = None
        self.crashes = note.crashes + has_died if start < end else 0
        self.running_alone: int | None = None
        self._died_alone = list(note.died_alone)
        if has_died and note.running_alone is not None:
            self._died_alone.append(note.running_alone)
        self._assigned_at = time.monotonic()
        self._horizon: int | None = None  # past the last record in hand when the first one finished

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= SUSPECT_CRASHES

    @property
    def is_full(self) -> bool:
        return super().is_full or (self.is_suspect and len(self.open) >= _SUSPECTS)

    @property
    def room(self) -> float:
        return _SUSPECTS if self.is_suspect else float("inf")

    def deliver(self, offset: int, delivery: Delivery) -> bool:
        if self.crashes:
            delivery.crashes = self.crashes
            # Twice, since so many run alone here that a kill from outside may well hit one.
            delivery.crashed_alone = self._died_alone.count(offset) >= 2
        return super().deliver(offset, delivery)

    def finish(self, offset: int) -> None:
        if self.crashes and self._horizon is None:
            self._horizon = self.next_unread
        super().finish(offset)
        if self.crashes and (self.committable or 0) >= (self._horizon or 0):
            is_early = time.monotonic() < self._assigned_at + _SUSPECT_SECONDS
            self.crashes = self.crashes if self.is_suspect and is_early else 0

    def commit(self, owner: str | None) -> tuple[int, str]:
        """The offset and the metadata. With no owner, for leaving."""
        offset = self.committable or 0
        died_alone = tuple(each for each in self._died_alone if each >= offset)[-_MOST_OFFSETS:]
        note = _Note(owner or "", self.running_alone if owner else None, self.crashes, died_alone)
        if not owner and self.read_until > offset:
            note.read_until, note.finished = self.read_until, _bitmap_of(self.finished, offset)
        return offset, "" if note == _Note() else msgspec.json.encode(note).decode()


def _bitmap_of(offsets: set[int], start: int) -> bytes:
    """As much of it as fits. The records beyond that run again."""
    bitmap = bytearray(MOST_UNCOMMITTED // 8)
    for place in (offset - start for offset in offsets):
        if 0 <= place < MOST_UNCOMMITTED:
            bitmap[place // 8] |= 1 << place % 8
    bitmap = bitmap.rstrip(b"\0")
    while len(packed := zlib.compress(bitmap)) > _MOST_BITMAP_BYTES:
        del bitmap[len(bitmap) * 3 // 4 :]
    return packed if bitmap else b""


def _offsets_in(packed: bytes, start: int) -> list[int]:
    with suppress(zlib.error):
        bitmap = zlib.decompressobj().decompress(packed, MOST_UNCOMMITTED // 8)
        return [start + at for at in range(8 * len(bitmap)) if bitmap[at // 8] >> at % 8 & 1]
    return []
