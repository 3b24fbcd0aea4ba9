"""aiokafka's consumer, with the three things that we need and it lacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.errors import KafkaError

_MARK = b"eventsource-fn "


class Members(msgspec.Struct):
    """What one worker tells the group when it joins, or what the leader has heard from all."""

    workers: set[str] = set()
    types: set[str] = set()


class GroupConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    async def commits(self, partitions: Iterable[TopicPartition]) -> dict[TopicPartition, Any]:
        """Each with its `offset` and its `metadata`, which `committed` leaves out."""
        return dict(await self._coordinator.fetch_committed_offsets(list(partitions)))


class SharingAssignor:
    """Assigns as `strategy` does, and passes `Members` around in the protocol's user data."""

    def __init__(self, strategy: Any, own: Members) -> None:
        self.name = strategy.name
        self.group = Members()
        self._strategy = strategy
        self._own = own

    def metadata(self, topics: Iterable[str]) -> Any:
        metadata = self._strategy.metadata(topics)
        metadata.user_data = _encoded(self._own)
        return metadata

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> Any:
        group = Members()
        for each in map(_members_in, members.values()):
            group.workers |= each.workers
            group.types |= each.types
        assignments, user_data = self._strategy.assign(cluster, members), _encoded(group)
        for assignment in assignments.values():
            assignment.user_data = user_data
        return assignments

    def on_assignment(self, assignment: Any) -> None:
        self.group = _members_in(assignment)
        self.group.workers |= self._own.workers  # The leader may be another program.


def _encoded(members: Members) -> bytes:
    return _MARK + msgspec.json.encode(members, order="sorted")


def _members_in(message: Any) -> Members:
    """Other programs' members have user data of their own, or none."""
    if (data := message.user_data or b"").startswith(_MARK):
        with suppress(ValueError):
            return msgspec.json.decode(data.removeprefix(_MARK), type=Members)
    return Members()


def _skip_empty_control_batches() -> None:
    """The log cleaner leaves them on compacted transactional topics (KAFKA-7467). Java's client
    skips them; aiokafka raises, for ever, and has no hook. All else that it reads is unchanged.
    """
    strict = PartitionRecords._contains_abort_marker

    def tolerant(self: Any, batch: Any) -> bool:
        try:
            return bool(strict(self, batch))
        except KafkaError:
            return False

    PartitionRecords._contains_abort_marker = tolerant


_skip_empty_control_batches()
