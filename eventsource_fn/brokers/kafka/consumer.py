"""Consume topics in a group, committing only up to the oldest unfinished record."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError, KafkaError

from ...app.errors import ConfigurationError
from ...engine.values import Delivery
from ..port import CONNECT_TIMEOUT, Consumer, Settings
from . import wire
from .offsets import CAPACITY, Offsets
from .reader import POLL_MS, Reader
from .sender import TIMING_OPTIONS, KafkaSender, stop

_CHECK_SECONDS = 2.0


class KafkaConsumer(KafkaSender, Consumer):
    capacity = CAPACITY

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.source, self.dlq = self.names.source, self.names.dlq
        timing = {k: v for k, v in self.address.options.items() if k in TIMING_OPTIONS}
        if not all(value.isdecimal() for value in timing.values()):
            raise ConfigurationError(f"the timeouts of {self.address} must be whole milliseconds")
        self._timing = {"session_timeout_ms": 10_000} | {k: int(v) for k, v in timing.items()}
        self._consumer: Any = None
        self._assigned: dict[TopicPartition, Offsets] = {}
        self._is_member = False
        self._next_check = 0.0
        self._commit_lock = asyncio.Lock()

    async def subscribe(self) -> None:
        for topic in (*self.names.sources, self.names.dlq):
            await self.partitions_of(topic)
        self._consumer = AIOKafkaConsumer(
            bootstrap_servers=self.address.host.split(","),
            group_id=self.names.group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            fetch_max_wait_ms=POLL_MS,
            fetch_max_bytes=16 * 2**20,
            metadata_max_age_ms=30_000,
            heartbeat_interval_ms=self._timing["session_timeout_ms"] // 4,
            **self._timing,
            **self.security,
        )
        await self.start(self._consumer)
        self._reader = Reader(self._consumer)
        self._probe = TopicPartition(self.destination, 0)
        with (
            self.address.failing_to(f"use the group {self.names.group} on"),
            suppress(TimeoutError),
        ):
            # A group that is not allowed shows here; one whose coordinator is slow does not.
            await asyncio.wait_for(self._consumer.committed(self._probe), CONNECT_TIMEOUT)
        self._consumer.subscribe(self.names.sources, listener=_Listener(self))

    async def fetch(self, limit: int) -> list[Delivery]:
        with self.address.failing_to("read from"):
            batches = await self._reader.poll(self._assigned, limit)
            deliveries = []
            for tp, records in batches.items():
                offsets = self._assigned[tp]
                for r in records:
                    record = wire.Record(r.key, r.value, r.headers, r.topic, r.partition, r.offset)
                    deliveries.append(delivery := wire.delivery_of(record))
                    offsets.deliver(r.offset, delivery)
            if not deliveries and self._reader.is_in_step and time.monotonic() > self._next_check:
                await self._check_in()
        return deliveries

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        assigned: dict[Any, Offsets] = self._assigned
        for delivery in deliveries:
            if not delivery.revoked:
                record = delivery.receipt
                if offsets := assigned.get((record.topic, record.partition)):
                    offsets.finish(record.offset)
        with self.address.failing_to("commit to"):
            await self._commit()

    async def is_drained(self) -> bool:
        if not self._is_member:
            return False
        consumer = self._consumer
        everywhere = [
            TopicPartition(topic, number)
            for topic in self.names.sources
            for number in await self.partitions_of(topic)
        ]
        with self.address.failing_to("read offsets from"):
            async with asyncio.timeout(CONNECT_TIMEOUT * 2):
                starts = await consumer.beginning_offsets(everywhere)
                for tp, end in (await consumer.end_offsets(everywhere)).items():
                    if starts[tp] < end and (await consumer.committed(tp) or 0) < end:
                        return False
        return True

    async def close(self) -> None:
        if self._consumer:
            await stop(self._consumer)
        await super().close()

    async def revoke(self) -> None:
        self._is_member = False
        with suppress(KafkaError, TimeoutError):
            await asyncio.wait_for(self._commit(), CONNECT_TIMEOUT)
        for offsets in self._assigned.values():
            offsets.revoke()
        self._assigned = {}

    def assign(self, partitions: Iterable[TopicPartition]) -> None:
        self._assigned = {tp: Offsets() for tp in partitions}
        self._is_member = True

    async def _commit(self) -> None:
        async with self._commit_lock:
            assigned = self._assigned
            due = {tp: o.committable for tp, o in assigned.items() if o.committable != o.committed}
            if due:
                # After a rebalance the partition's next owner handles these records again.
                with suppress(CommitFailedError, IllegalStateError):
                    await self._consumer.commit(due)
                    for tp, offset in due.items():
                        assigned[tp].committed = offset

    async def _check_in(self) -> None:
        """Notice an outage, which aiokafka hides, and commit past transaction markers."""
        async with asyncio.timeout(CONNECT_TIMEOUT):
            await self._consumer.end_offsets([self._probe])
        with suppress(IllegalStateError, TimeoutError):
            async with asyncio.timeout(1):
                for tp, offsets in list(self._assigned.items()):
                    position = await self._consumer.position(tp)
                    if position and not offsets.open:
                        offsets.committable = position
                await self._commit()
        self._next_check = time.monotonic() + _CHECK_SECONDS


class _Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: KafkaConsumer) -> None:
        self._consumer = consumer

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        await self._consumer.revoke()

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._consumer.assign(assigned)
