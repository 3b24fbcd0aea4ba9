"""Consume streams as one member of a group."""

from __future__ import annotations

import logging
import math
import socket
import time
import uuid
from collections.abc import Sequence
from typing import Any

from redis.exceptions import ResponseError

from ...engine.values import Delivery
from ..port import Consumer, CountsCrashes, Leases, Redelivers, Settings
from . import scripts, wire
from .client import pairs
from .sender import RedisSender

log = logging.getLogger("eventsource_fn")

# Reads block no longer than this, so that a due retry is never much later.
_SWEEP_SECONDS = 0.1


class RedisConsumer(RedisSender, Consumer, Redelivers, Leases, CountsCrashes):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.source, self.dlq = self.names.source, self.names.dlq
        self.capacity = settings.prefetch
        self.renew_every = settings.pending_idle_ms / 3000
        self._idle_ms = settings.pending_idle_ms
        self._name = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._held: dict[str, dict[str, Delivery]] = {each: {} for each in self.names.sources}
        self._named_sources = settings.sources
        self._next_sweep = 0.0
        self._is_subscribed = False
        self._scripts = {
            text: self.redis.register_script(text)
            for text in (scripts.RECLAIM, scripts.RETRY, scripts.RENEW, scripts.LEAVE)
        }

    async def subscribe(self) -> None:
        await self.connect()
        with self.address.failing_to(f"consume {self.source.name} on"):
            for stream in self._named_sources:
                if not await self.redis.exists(stream):
                    log.warning("the stream %s does not exist yet; is that its name?", stream)
            await self._create_groups()
            for stream in self.names.sources:
                await self._reclaim(stream, 0)  # Fails now if scripts or XPENDING IDLE are barred.
        self._is_subscribed = True

    async def fetch(self, limit: int) -> list[Delivery]:
        if not limit:
            return []
        with self.address.failing_to("read from"):
            try:
                return await self._sweep(limit) or await self._read(limit)
            except ResponseError as error:
                if "NOGROUP" not in str(error) and "UNBLOCKED" not in str(error):
                    raise
                log.warning(
                    "the stream or the group %s was deleted; making it again", self.names.group
                )
                await self._create_groups()
                return await self._read(limit)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        with self.address.failing_to("acknowledge on"):
            for stream, held in self._held.items():
                mine = [each for each in deliveries if each.origin == stream]
                if not mine:
                    continue
                await self.redis.execute_command(
                    "XACK", stream, self.names.group, *[each.id for each in mine]
                )
                if counted := [each.id for each in mine if each.attempt > 1 or each.crashes]:
                    marks = [f"{entry_id}:alone" for entry_id in counted]
                    await self.redis.hdel(self._attempts(stream), *counted, *marks)
                for each in mine:
                    held.pop(each.id, None)

    async def retry(self, delivery: Delivery, delay: float) -> None:
        stream, delay_ms = delivery.origin, math.ceil(delay * 1000)
        # First, because a sweep may bring the entry back before this reply is read.
        self._held[stream].pop(delivery.id, None)
        with self.address.failing_to("schedule a retry on"):
            arguments = (delivery.id, delivery.attempt, delay_ms, self._idle_ms)
            if not await self._run(scripts.RETRY, stream, *arguments):
                # Its producer has trimmed the stream, and this is the only copy left.
                copy = wire.copy_for(self.names.group, delivery.receipt, delivery.fallback_id)
                await self.redis.xadd(stream, copy)
                await self.ack([delivery])

    async def renew(self) -> None:
        with self.address.failing_to("renew entries on"):
            for stream, held in self._held.items():
                if renewing := dict(held):
                    for lost in await self._run(scripts.RENEW, stream, *renewing):
                        delivery = renewing[lost.decode()]
                        if held.get(delivery.id) is delivery:
                            held.pop(delivery.id).revoked = True

    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        key, field = self._attempts(delivery.origin), f"{delivery.id}:alone"
        with self.address.failing_to("write to"):
            await (self.redis.hset(key, field, 1) if is_alone else self.redis.hdel(key, field))

    async def is_drained(self) -> bool:
        with self.address.failing_to("read from"):
            for stream in self.names.sources:
                try:
                    if (await self.redis.execute_command("XPENDING", stream, self.names.group))[0]:
                        return False
                except ResponseError:
                    return False  # The next fetch makes the group again, or reports the error.
        return True

    async def close(self) -> None:
        try:
            with self.address.failing_to("hand entries back to"):
                for stream in self.names.sources if self._is_subscribed else ():
                    await self._run(scripts.LEAVE, stream)
        finally:
            await super().close()

    async def _create_groups(self) -> None:
        for stream in self.names.sources:
            try:
                await self.redis.xgroup_create(stream, self.names.group, id="0", mkstream=True)
            except ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise
            else:
                await self.redis.delete(self._attempts(stream))  # A deleted group's leftovers.

    async def _sweep(self, limit: int) -> list[Delivery]:
        if time.monotonic() < self._next_sweep:
            return []
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        found: list[Delivery] = []
        for stream in self.names.sources:
            found += await self._reclaim(stream, limit - len(found))
        # Held only once every stream has answered, or an error would leave them held but not run.
        for delivery in found:
            self._held[delivery.origin][delivery.id] = delivery
        if len(found) == limit:
            self._next_sweep = 0
        return found

    async def _reclaim(self, stream: str, limit: int) -> list[Delivery]:
        held, found = self._held[stream], []
        entries = await self._run(scripts.RECLAIM, stream, self._idle_ms, limit)
        for raw_id, fields, crashes, failed, alone in entries:
            entry_id = raw_id.decode()
            if not fields:
                log.error("%s was trimmed from %s before it was handled", entry_id, stream)
            elif entry_id not in held:
                delivery = wire.delivery_of(stream, entry_id, pairs(fields))
                delivery.attempt, delivery.crashes = failed + 1, crashes
                delivery.crashed_alone = bool(alone and crashes)
                found.append(delivery)
        return found

    async def _read(self, limit: int) -> list[Delivery]:
        streams = self.names.sources
        reply = await self.redis.execute_command(
            *("XREADGROUP", "GROUP", self.names.group, self._name),
            *("COUNT", max(limit // len(streams), 1), "BLOCK", int(_SWEEP_SECONDS * 1000)),
            *("STREAMS", *streams, *(">" for _ in streams)),
        )
        deliveries = []
        for raw_stream, entries in reply or ():
            stream = raw_stream.decode()
            held = self._held[stream]
            for raw_id, fields in entries:
                entry_id = raw_id.decode()
                held[entry_id] = delivery = wire.delivery_of(stream, entry_id, pairs(fields))
                deliveries.append(delivery)
        return deliveries

    def _attempts(self, stream: str) -> str:
        return scripts.keys(stream, self.names.group)[1]

    async def _run(self, script: str, stream: str, *arguments: object) -> Any:
        group = self.names.group
        return await self._scripts[script](
            scripts.keys(stream, group), (group, self._name, *arguments)
        )
