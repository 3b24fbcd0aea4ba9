"""Kafka without the cluster."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Sequence

from ...codec.encoding import Message
from ...concurrency.clock import FastForward
from ...delivery.letters import Cause
from ...delivery.values import Delivery
from ..emulation import Emulation
from ..port import DeadLetterWriter, Settings
from . import wire
from .offsets import PREFETCH, Offsets

_PARTITIONS = 4


class Partition:
    def __init__(self) -> None:
        self.log: deque[wire.Record] = deque()  # from the committed offset on
        self.end = 0
        self.unread: deque[wire.Record] = deque()
        self.offsets = Offsets()

    def commit(self) -> None:
        while self.log and self.log[0].offset < (self.offsets.committable or 0):
            self.log.popleft()


class KafkaEmulation(Emulation, DeadLetterWriter):
    system = "kafka"

    def __init__(self, settings: Settings, clock: FastForward) -> None:
        super().__init__(settings, clock)
        self._names = wire.Names(settings)
        self.source, self.dlq = self._names.source, self._names.dlq
        self.destination = self._names.sources[0]
        self.prefetch = PREFETCH
        self.partitions = [Partition() for _ in range(_PARTITIONS)]

    @property
    def backlog(self) -> int:
        return sum(len(partition.unread) for partition in self.partitions)

    async def send(self, messages: Sequence[Message]) -> None:
        for message in messages:
            record = wire.record_of(message)
            number = self.next_number() if record.key is None else zlib.crc32(record.key)
            record.topic, record.partition = self.destination, number % _PARTITIONS
            partition = self.partitions[record.partition]
            record.offset, partition.end = partition.end, partition.end + 1
            partition.log.append(record)
            partition.unread.append(record)

    def take(self, limit: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        for partition in self.partitions:
            while partition.unread and len(deliveries) < limit and not partition.offsets.is_full:
                record = partition.unread.popleft()
                if partition.offsets.deliver(record.offset, delivery := wire.delivery_of(record)):
                    deliveries.append(delivery)
            partition.commit()
        return deliveries

    @property
    def is_holding_back(self) -> bool:
        return any(partition.offsets.is_full for partition in self.partitions)

    def ack(self, delivery: Delivery) -> None:
        partition = self.partitions[delivery.receipt.partition]
        partition.offsets.finish(delivery.receipt.offset)
        partition.commit()

    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        record = next(wire.dead_letter_records(delivery, cause, self._names.group))
        record.offset = len(self.dead_letters)
        self.dead_letters.append(wire.letter_of(record))

    async def is_drained(self) -> bool:
        return not any(partition.log for partition in self.partitions)

    async def close(self) -> None:
        for partition in self.partitions:
            partition.unread = partition.log.copy()
            partition.offsets = Offsets(partition.offsets.finished, partition.offsets.read_until)
