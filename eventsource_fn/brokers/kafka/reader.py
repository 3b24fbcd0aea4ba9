"""Poll aiokafka's consumer without ever skipping a record."""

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
    UnsupportedCodecError,
)

from ...app.text import describe
from .offsets import Offsets

log = logging.getLogger("eventsource_fn")

POLL_MS = 200
_BATCH = 500
_WARY_SECONDS = 5.0
_UNREADABLE_SECONDS = 60.0

Batches = dict[TopicPartition, list[Any]]


class Reader:
    """When one record cannot be unpacked, aiokafka drops all that the same call had read, from
    every partition, and has moved past them. So after any error, all partitions are rewound.
    """

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._wary_until = 0.0
        self.is_in_step = True  # whether the consumer's positions are what has been delivered

    async def poll(self, assigned: dict[TopicPartition, Offsets], limit: int) -> Batches:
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
        most = min(limit or 1, _BATCH)
        if now > self._wary_until or len(full) == len(assigned):
            return await self._read(assigned, (), 10 if full else POLL_MS, most)
        # One partition at a time, to find the one at fault and keep the others moving.
        for tp in assigned.keys() - full:
            if (batches := await self._read(assigned, (tp,), 10, most)) or not self.is_in_step:
                return batches
        return {}

    async def _read(
        self,
        assigned: dict[TopicPartition, Offsets],
        only: tuple[TopicPartition, ...],
        wait_ms: int,
        most: int,
    ) -> Batches:
        try:
            async with asyncio.timeout(1):  # It ignores its own timeout during a rebalance.
                return dict(
                    await self._consumer.getmany(*only, timeout_ms=wait_ms, max_records=most)
                )
        except TimeoutError:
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
                    *(tp.partition, tp.topic, describe(error)),
                )
            return {}

    async def _rewind(self, assigned: dict[TopicPartition, Offsets]) -> None:
        consumer = self._consumer
        for tp, offsets in list(assigned.items()):
            with suppress(IllegalStateError):  # It has been revoked meanwhile.
                offset = offsets.next_unread
                offset = await consumer.committed(tp) if offset is None else offset
                if offset is None:
                    await consumer.seek_to_beginning(tp)
                else:
                    consumer.seek(tp, offset)
        self.is_in_step = True
