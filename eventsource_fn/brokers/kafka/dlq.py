"""Read, replay and settle the records of the dead-letter topic."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from itertools import groupby
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from ..letters import DeadLetter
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
            bootstrap_servers=self.address.host.split(","),
            auto_offset_reset="earliest",
            fetch_max_wait_ms=20,
            **self.security,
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
                        yield [letter for letter in letters if wire.SETTLED not in letter.headers]
        finally:
            await stop(reader)

    async def resend(self, letters: Sequence[DeadLetter]) -> None:
        default = self.destination
        for topic, run in groupby(
            letters, lambda it: it.headers.get("dlq_original_topic", default)
        ):
            await self.produce(topic, [wire.replay_record(it, self.names.group) for it in run])

    async def remove(self, letters: Sequence[DeadLetter]) -> None:
        offsets = defaultdict(list)
        for letter in letters:
            offsets[letter.receipt.partition].append(letter.receipt.offset)
        for partition, settled in offsets.items():
            marker = wire.settled_record(settled, self.names.group)
            await self.produce(self.names.dlq, [marker], partition)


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
