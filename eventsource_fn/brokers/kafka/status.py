"""A group's counts, from its committed offsets. It never joins the group."""

from __future__ import annotations

import asyncio
import time
from contextlib import aclosing, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from ..port import CONNECT_TIMEOUT, Inspector, Status
from .client import GroupConsumer
from .dlq import KafkaDeadLetters
from .sender import stop


class KafkaStatus(KafkaDeadLetters, Inspector):
    _offsets: Any = None

    async def backlog(self) -> int:
        return sum(end - start for start, end in (await self._unfinished()).values())

    async def status(self) -> Status:
        unfinished, letters = await self._unfinished(), 0
        async with aclosing(self.scan()) as pages:
            async for page in pages:
                letters += sum(each.group in ("", self.names.group) for each in page)
        return Status(
            backlog=sum(end - start for start, end in unfinished.values()),
            dead_letters=letters,
            oldest_age=await self._age_of({tp: it[0] for tp, it in unfinished.items()}),
            workers=await self._members(),
            note="the backlog is all that lies past the committed offsets, in hand or not",
        )

    async def close(self) -> None:
        if self._offsets:
            await stop(self._offsets)
        await super().close()

    async def _unfinished(self) -> dict[TopicPartition, tuple[int, int]]:
        """The first offset and the end, of each partition that has any."""
        everywhere = [
            TopicPartition(topic, number)
            for topic in self.names.sources
            for number in await self.partitions_of(topic)
        ]
        if not self._offsets:
            group = {"group_id": self.names.group, "enable_auto_commit": False}
            await self.start(client := GroupConsumer(**group, **self.connection))
            self._offsets = client
        with self.address.failing_to("read offsets from"):
            async with asyncio.timeout(2 * CONNECT_TIMEOUT):
                starts = await self._offsets.beginning_offsets(everywhere)
                for tp, commit in (await self._offsets.commits(everywhere)).items():
                    starts[tp] = max(starts[tp], commit.offset)
                ends = await self._offsets.end_offsets(everywhere)
        return {tp: (starts[tp], end) for tp, end in ends.items() if starts[tp] < end}

    async def _age_of(self, offsets: dict[TopicPartition, int]) -> float | None:
        if not offsets:
            return None
        await self.start(reader := AIOKafkaConsumer(fetch_max_wait_ms=20, **self.connection))
        times: list[int] = []
        try:
            reader.assign(list(offsets))
            for tp, offset in offsets.items():
                reader.seek(tp, offset)
            # A transaction's marker takes an offset too, and reading there gives no record.
            with self.address.failing_to("read from"), suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    while len(times) < len(offsets):
                        record = await reader.getone()
                        reader.pause(TopicPartition(record.topic, record.partition))
                        times.append(record.timestamp)
        finally:
            await stop(reader)
        known = [each for each in times if each and each > 0]
        return time.time() - min(known) / 1000 if known else None

    async def _members(self) -> int | None:
        """None if the cluster does not say."""
        admin = AIOKafkaAdminClient(**self.connection)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await admin.start()
                (answer,) = await admin.describe_consumer_groups([self.names.group])
            error, _, _, _, _, members, *_ = answer.groups[0]
            return None if error else len(members)
        except (KafkaError, NotImplementedError, TimeoutError):
            return None
        finally:
            await admin.close()
