"""Poll aiokafka's consumer without ever skipping a record unnoticed."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import (
    CorruptRecordException,
    IllegalStateError,
    KafkaError,
    NoOffsetForPartitionError,
    OffsetOutOfRangeError,
    UnsupportedCodecError,
)

from ...app.text import describe
from ..port import SEND_TIMEOUT
from .partitions import Partition

log = logging.getLogger("eventsource_fn")

POLL_MS = 200
_BATCH = 500
_WARY_SECONDS = 5.0
_UNREADABLE_SECONDS = 60.0

Assigned = dict[TopicPartition, Partition]
Batches = dict[TopicPartition, list[Any]]


class Reader:
    """When one record cannot be unpacked, aiokafka drops all that the same call had read, from
    every partition, and has moved past them. So after any error, all partitions are rewound.
    """

    def __init__(self, consumer: Any, group: str) -> None:
        self._consumer = consumer
        self._group = group
        self._wary_until = 0.0
        self._out_of_range: set[TopicPartition] = set()
        self.is_in_step = True  # whether the consumer's positions are what has been delivered

    async def look_up(self, partitions: list[TopicPartition], alive: set[str]) -> Assigned:
        """Where the group stands in partitions that have just been assigned."""
        if not partitions:
            return {}
        consumer, assigned = self._consumer, {}
        async with asyncio.timeout(SEND_TIMEOUT):
            commits = await consumer.commits(partitions)
            starts = await consumer.beginning_offsets(partitions)
            for tp, end in (await consumer.end_offsets(partitions)).items():
                offset, metadata = commits.get(tp, (starts[tp], ""))
                assigned[tp] = Partition(offset, metadata, alive, end)
        self.is_in_step = False
        return assigned

    async def poll(self, assigned: Assigned, limit: int) -> Batches:
        """Even with no room, poll: a member that does not is thrown out of its group."""
        consumer, now = self._consumer, time.monotonic()
        if not self.is_in_step:
            await self._rewind(assigned)
        full = {
            tp
            for tp, it in assigned.items()
            if it.is_full or it.unreadable_until > now or not limit
        }
        with suppress(IllegalStateError):
            paused = consumer.paused()
            consumer.pause(*full - paused)
            consumer.resume(*paused - full)
        most = int(min(limit or 1, _BATCH, *(each.room for each in assigned.values())))
        if now > self._wary_until or len(full) == len(assigned):
            return await self._read(assigned, (), 10 if full else POLL_MS, most)
        # One partition at a time, to find the one at fault and keep the others moving.
        for tp in assigned.keys() - full:
            if (batches := await self._read(assigned, (tp,), 10, most)) or not self.is_in_step:
                return batches
        return {}

    async def _read(
        self, assigned: Assigned, only: tuple[TopicPartition, ...], wait_ms: int, most: int
    ) -> Batches:
        try:
            async with asyncio.timeout(1):  # It ignores its own timeout during a rebalance.
                return dict(
                    await self._consumer.getmany(*only, timeout_ms=wait_ms, max_records=most)
                )
        except TimeoutError:
            return {}
        except (NoOffsetForPartitionError, OffsetOutOfRangeError) as error:
            if isinstance(error, OffsetOutOfRangeError):
                self._out_of_range.update(error.args[0])
            self.is_in_step = False
            return {}
        except Exception as error:
            self.is_in_step = False
            is_about_a_record = isinstance(error, CorruptRecordException | UnsupportedCodecError)
            if isinstance(error, KafkaError) and not is_about_a_record:
                raise
            self._wary_until = time.monotonic() + _WARY_SECONDS
            for tp in only:
                assigned[tp].unreadable_until = time.monotonic() + _UNREADABLE_SECONDS
                log.error(
                    "partition %d of %s waits at a record that cannot be unpacked: %s",
                    tp.partition,
                    tp.topic,
                    describe(error),
                )
            return {}

    async def _rewind(self, assigned: Assigned) -> None:
        consumer = self._consumer
        async with asyncio.timeout(SEND_TIMEOUT):
            starts = await consumer.beginning_offsets(list(assigned)) if assigned else {}
            ends = await consumer.end_offsets(list(assigned)) if assigned else {}
        out_of_range, self._out_of_range = self._out_of_range, set()
        for tp, start in starts.items():
            offset = assigned[tp].next_unread or 0
            if offset < start:
                log.error(
                    "%d records of partition %d of %s were deleted before the group %s read them",
                    start - offset,
                    tp.partition,
                    tp.topic,
                    self._group,
                )
            elif offset > ends[tp] and tp in out_of_range:
                log.error("partition %d of %s has shrunk; reading it again", tp.partition, tp.topic)
            else:
                start = offset
            if start != offset:
                assigned[tp].jump_to(start)
            with suppress(IllegalStateError):  # It has been revoked meanwhile.
                consumer.seek(tp, start)
        self.is_in_step = True
