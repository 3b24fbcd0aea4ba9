"""Consume topics in a group, committing only up to the oldest unfinished record."""

from __future__ import annotations

import asyncio
import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor

from ...app.errors import BrokerError, ConfigurationError, FatalBrokerError
from ...app.routes import ANY_TYPE
from ...delivery.values import Delivery, Verdict
from ..port import (
    CONNECT_TIMEOUT,
    Consumer,
    CountsCrashes,
    Rebalances,
    Settings,
    TellsTypes,
    done_among,
)
from . import wire
from .client import GroupConsumer, Members, SharingAssignor
from .offsets import PREFETCH
from .reader import POLL_MS, Assigned, Batches, Reader
from .sender import TIMING_OPTIONS, KafkaSender, stop

log = logging.getLogger("eventsource_fn")

_CHECK_SECONDS = 2.0
_COMMITS_A_SECOND = 4  # Event Hubs' limit
# After a crash commits are not paced for so long, which leaves the offset just before the culprit.
_HURRY_SECONDS = 5.0
_SESSION_MS = 45_000
_REBALANCE_MS = 60_000

_FATAL = {
    errors.InconsistentGroupProtocolError: "its other members use neither the roundrobin nor the "
    "range assignor",
    errors.InvalidSessionTimeoutError: "the cluster refuses the session timeout; set "
    "?session_timeout_ms= within its group.min.session.timeout.ms and group.max.session.timeout.ms",
    errors.InvalidGroupIdError: "the cluster refuses the group's name",
    errors.GroupAuthorizationFailedError: "this user may not read as that group",
    errors.TopicAuthorizationFailedError: "this user may not read the topic",
}


class KafkaConsumer(KafkaSender, Consumer, CountsCrashes, TellsTypes, Rebalances):
    prefetch = PREFETCH
    blames_only_the_hand = False
    answers_last = 0.0

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.source = self.names.source
        timing = {k: v for k, v in self.address.options.items() if k in TIMING_OPTIONS}
        if not all(value.isdecimal() for value in timing.values()):
            raise ConfigurationError(f"the timeouts of {self.address} must be whole milliseconds")
        self._timing = {"session_timeout_ms": _SESSION_MS} | {k: int(v) for k, v in timing.items()}
        session_ms = self._timing["session_timeout_ms"]
        self._heartbeat_ms = min(session_ms // 4, 3_000)
        # No longer than the group would wait for a dead member, less the time to notice and rejoin.
        longest_ms = min(session_ms, _REBALANCE_MS) - self._heartbeat_ms - 1_250
        self._revoke_seconds = max(longest_ms / 1000, 0.5)
        self._name, self._types = uuid.uuid4().hex[:12], settings.types
        self._consumer: Any = None
        self._assigned: Assigned = {}
        self._unprepared: list[TopicPartition] | None = None  # assigned, but not yet looked up
        self._is_member = False
        self._next_check = self._hurry_until = 0.0
        self._commit_times = deque([-math.inf] * _COMMITS_A_SECOND, maxlen=_COMMITS_A_SECOND)
        self._commit_lock = asyncio.Lock()

    async def subscribe(self) -> None:
        for topic in (*self.names.sources, self.names.dlq):
            await self.partitions_of(topic)
        await self.refuse_a_compacted_dlq()
        await self._connect(RoundRobinPartitionAssignor)
        self._probe = TopicPartition(self.destination, 0)
        with (
            self.address.failing_to(f"use the group {self.names.group} on"),
            suppress(TimeoutError),
        ):
            # A group that is not allowed shows here; one whose coordinator is slow does not.
            await asyncio.wait_for(self._consumer.committed(self._probe), CONNECT_TIMEOUT)

    async def join(self) -> None:
        tell_at: float | None = time.monotonic() + CONNECT_TIMEOUT
        while not self._is_member:
            await self._poll(0)
            if tell_at and time.monotonic() > tell_at:
                tell_at = None
                log.info("waiting for the group %s to rebalance", self.names.group)

    async def is_handled(self, event_type: str) -> bool:
        return not self._assignor.group.types.isdisjoint((event_type, ANY_TYPE))

    async def fetch(self, limit: int) -> list[Delivery]:
        with self.address.failing_to("read from"):
            if self._unprepared is not None:
                await self._prepare(self._unprepared)
            await self._commit_if_due()
            deliveries = []
            for tp, records in (await self._poll(limit)).items():
                partition = self._assigned[tp]
                for r in records:
                    record = wire.Record(
                        r.key, r.value, r.headers, r.topic, r.partition, r.offset, r.timestamp
                    )
                    if partition.deliver(r.offset, delivery := wire.delivery_of(record)):
                        deliveries.append(delivery)
            if not deliveries and self._reader.is_in_step and time.monotonic() > self._next_check:
                await self._check_in()
        return deliveries

    @property
    def is_holding_back(self) -> bool:
        return any(each.is_full and not each.is_suspect for each in self._assigned.values())

    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        if not (deliveries := done_among(verdicts)):
            return
        assigned: dict[Any, Any] = self._assigned
        for delivery in deliveries:
            record = delivery.receipt
            partition = assigned.get((record.topic, record.partition))
            # After a rebalance, the same record may be in hand again as another delivery.
            if partition and partition.open.get(record.offset) is delivery:
                partition.finish(record.offset)
        with self.address.failing_to("commit to"):
            await self._commit_if_due()

    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        record = delivery.receipt
        if partition := self._assigned.get(TopicPartition(record.topic, record.partition)):
            partition.running_alone = record.offset if is_alone else None
            with self.address.failing_to("commit to"):
                await self._commit()

    async def is_drained(self) -> bool:
        if not self._is_member or self._unprepared is not None:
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
            await self._leave_partitions()
            await stop(self._consumer)
        await super().close()

    async def revoke(self) -> None:
        """The next owner starts only after this, so it cannot overtake a handler that runs here."""
        self._is_member, self._unprepared = False, None
        in_hand = [
            each for partition in self._assigned.values() for each in partition.open.values()
        ]
        for delivery in in_hand:
            delivery.revoked = True
        if in_hand:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.give_up(in_hand), self._revoke_seconds)
        await self._leave_partitions()

    def assign(self, partitions: Iterable[TopicPartition]) -> None:
        self._is_member, self._unprepared = True, list(partitions)

    async def _connect(self, strategy: Any) -> None:
        """With one assignor only: given two, aiokafka joins twice in every rebalance."""
        session_ms = self._timing["session_timeout_ms"]
        assignor = SharingAssignor(strategy, Members({self._name}, set(self._types)))
        consumer = GroupConsumer(
            group_id=self.names.group,
            enable_auto_commit=False,
            auto_offset_reset="none",  # The reader does that, and says what has been missed.
            isolation_level="read_committed",
            fetch_max_wait_ms=POLL_MS,
            fetch_max_bytes=16 * 2**20,
            metadata_max_age_ms=30_000,
            heartbeat_interval_ms=self._heartbeat_ms,
            rebalance_timeout_ms=_REBALANCE_MS,
            request_timeout_ms=max(_REBALANCE_MS, session_ms) + 5_000,  # A join takes that long.
            partition_assignment_strategy=[assignor],
            **self._timing,
            **self.connection,
        )
        await self.start(consumer)
        previous, self._consumer, self._assignor = self._consumer, consumer, assignor
        self._reader = Reader(consumer, self.names.group)
        if previous:
            await stop(previous)

    async def _poll(self, limit: int) -> Batches:
        assigned = self._assigned
        with self.address.failing_to("read from"):
            if not self._consumer.subscription():
                self._consumer.subscribe(self.names.sources, listener=_Listener(self))
            try:
                batches = await self._reader.poll(assigned, limit)
            except tuple(_FATAL) as error:
                is_mismatch = isinstance(error, errors.InconsistentGroupProtocolError)
                if is_mismatch and self._assignor.name != RangePartitionAssignor.name:
                    await self._connect(RangePartitionAssignor)  # Java's default
                    return {}
                raise FatalBrokerError(
                    f"cannot consume {self.source.name} as the group {self.names.group} on "
                    f"{self.address}: {_FATAL[type(error)]}"
                ) from None
        # What was read around a rebalance is read again by whoever has the partition then.
        return batches if self._is_member and assigned and assigned is self._assigned else {}

    async def _prepare(self, partitions: list[TopicPartition]) -> None:
        """The commit names the new owner before any record can kill the process."""
        assigned = await self._reader.look_up(partitions, self._assignor.group.workers)
        if partitions is self._unprepared:
            self._assigned = assigned
            await self._commit()
            if partitions is self._unprepared:
                self._unprepared = None
            if any(partition.crashes for partition in assigned.values()):
                self._hurry_until = time.monotonic() + _HURRY_SECONDS

    async def _leave_partitions(self) -> None:
        try:
            with self.address.failing_to("commit to"):
                await asyncio.wait_for(self._commit(is_leaving=True), CONNECT_TIMEOUT)
        except BrokerError as error:
            log.warning("%s; what has finished since the last commit will run again", error)
        self._assigned = {}

    async def _commit_if_due(self) -> None:
        now, recent = time.monotonic(), self._commit_times
        is_caught_up = not any(partition.open for partition in self._assigned.values())
        is_due = is_caught_up or now > recent[-1] + 1 / _COMMITS_A_SECOND
        if now < self._hurry_until or (is_due and now > recent[0] + 1):
            await self._commit()

    async def _commit(self, is_leaving: bool = False) -> None:
        async with asyncio.timeout(2 * CONNECT_TIMEOUT), self._commit_lock:
            assigned = self._assigned
            if is_leaving:
                self._assigned = {}  # so that no later commit counts a start again
            commits = {
                tp: partition.commit(None if is_leaving else self._name)
                for tp, partition in assigned.items()
            }
            if due := {tp: it for tp, it in commits.items() if it != assigned[tp].committed}:
                self._commit_times.append(time.monotonic())
                try:
                    await self._consumer.commit(due)
                except (errors.CommitFailedError, errors.IllegalStateError):
                    log.warning(
                        "a commit was refused, since the group %s is rebalancing or has dropped "
                        "this worker: what has finished since the last one may run again",
                        self.names.group,
                    )
                for tp, commit in due.items():
                    assigned[tp].committed = commit

    async def _check_in(self) -> None:
        """Notice an outage, which aiokafka hides, and commit past transaction markers."""
        async with asyncio.timeout(CONNECT_TIMEOUT):
            await self._consumer.end_offsets([self._probe])
        with suppress(errors.IllegalStateError, TimeoutError):
            async with asyncio.timeout(1):
                for tp, partition in list(self._assigned.items()):
                    position = await self._consumer.position(tp)
                    if position and not partition.open and self._is_member:
                        partition.committable = position
        self._next_check = time.monotonic() + _CHECK_SECONDS


class _Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: KafkaConsumer) -> None:
        self._consumer = consumer

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        await self._consumer.revoke()

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._consumer.assign(assigned)
