"""Read, replay and settle the records of the dead-letter topic."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from itertools import groupby
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from msgspec.structs import replace

from ...app.text import one_line
from ...delivery.letters import DeadLetter
from ..letters import whole_number
from ..port import SEND_TIMEOUT, DeadLetterBrowser
from . import wire
from .sender import KafkaSender, stop

_PAGE = 200


class KafkaDeadLetters(KafkaSender, DeadLetterBrowser):
    async def connect(self) -> None:
        await self.partitions_of(self.names.dlq)

    async def scan(self) -> AsyncGenerator[list[DeadLetter]]:
        dlq, group = self.names.dlq, self.names.group
        partitions = [TopicPartition(dlq, n) for n in sorted(await self.partitions_of(dlq))]
        reader = AIOKafkaConsumer(
            auto_offset_reset="earliest", fetch_max_wait_ms=20, **self.connection
        )
        await self.start(reader)
        try:
            with self.address.failing_to(f"read {dlq} on"):
                reader.assign(partitions)
                for tp, end in (await reader.end_offsets(partitions)).items():
                    # A letter's marker comes after it, so each partition is read twice.
                    settled: set[int] = set()
                    async for page in _read(reader, tp, end):
                        settled.update(o for r, _ in page for o in wire.settled_offsets(r, group))
                    async for page in _read(reader, tp, end):
                        letters = (
                            wire.letter_of(*it) for it in page if it[0].offset not in settled
                        )
                        yield [
                            await self._checked_for_replay(it)
                            for it in letters
                            if wire.SETTLED not in it.headers
                        ]
        finally:
            await stop(reader)

    async def resend(self, letters: Sequence[DeadLetter]) -> None:
        for (topic, number), run in groupby(letters, self._origin_of):
            # Clients hash keys differently, so the key alone may lead to another partition.
            partition = number if number in await self.partitions_of(topic) else None
            records = [wire.replay_record(letter, self.names.group) for letter in run]
            await self.produce(topic, records, partition)

    async def remove(self, letters: Sequence[DeadLetter]) -> None:
        offsets = defaultdict(list)
        for letter in letters:
            offsets[letter.receipt.partition].append(letter.receipt.offset)
        for partition, settled in offsets.items():
            marker = wire.settled_record(settled, self.names.group)
            await self.produce(self.names.dlq, [marker], partition)

    def _origin_of(self, letter: DeadLetter) -> tuple[str, int | None]:
        number = letter.headers.get("dlq_original_partition", "")
        topic = letter.headers.get("dlq_original_topic", self.destination)
        return topic, whole_number(number) if number.isdecimal() else None

    async def _checked_for_replay(self, letter: DeadLetter) -> DeadLetter:
        if not await self.is_compacted(topic := self._origin_of(letter)[0]):
            return letter
        reason = f"{one_line(topic)} is compacted, so it would replace any newer value of its key"
        return replace(letter, not_replayable=reason)


async def _read(
    reader: Any, tp: TopicPartition, end: int
) -> AsyncIterator[list[tuple[wire.Record, int]]]:
    reader.pause(*reader.assignment() - {tp})
    reader.resume(tp)
    await reader.seek_to_beginning(tp)
    while await reader.position(tp) < end:
        async with asyncio.timeout(SEND_TIMEOUT):
            batches: dict[TopicPartition, list[Any]] = {}
            while not batches and await reader.position(tp) < end:
                batches = await reader.getmany(tp, timeout_ms=200, max_records=_PAGE)
        yield [
            (wire.Record(r.key, r.value, r.headers, r.topic, r.partition, r.offset), r.timestamp)
            for r in batches.get(tp, ())
            if r.offset < end
        ]
