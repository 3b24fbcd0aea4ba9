"""Consume streams as one member of a group."""

from __future__ import annotations

import asyncio
import logging
import math
import random
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from redis.exceptions import ResponseError

from ...app.routes import ANY_TYPE
from ...concurrency.coalescing import Coalescer
from ...delivery.letters import Cause
from ...delivery.progress import Progress, progress_in
from ...delivery.values import Delivery, Verdict
from ..leases import Leases
from ..port import (
    MOST_BYTES_IN_HAND,
    Consumer,
    CountsCrashes,
    Settings,
    TellsTypes,
    Trims,
    done_among,
)
from . import scripts, wire
from .client import Script, pairs
from .group import Membership
from .sender import RedisSender

log = logging.getLogger("eventsource_fn")

# Reads block no longer than this, so that a due retry is never much later.
_SWEEP_SECONDS = 0.1
# For so long, a worker leaves the first look to others after it has met an event that it has no
# handler for, or has sent back one that it could not run.
_UNHANDLED_SECONDS, _SHARING_SECONDS = 5.0, 0.5
_STANDBY_SECONDS = 0.25
_FETCH_BYTES = MOST_BYTES_IN_HAND // 8
_RENEWED_AT_ONCE = 1_000


class RedisConsumer(RedisSender, Consumer, CountsCrashes, TellsTypes, Trims):
    def __init__(self, settings: Settings) -> None:
        # In order, a read whose reply was lost must be noticed, so the client may not repeat it.
        super().__init__(settings, retries=0 if settings.ordered else 1)
        self.source = self.names.source
        self.prefetch = settings.prefetch
        self.extend_every = settings.pending_idle_ms / 3000
        self._idle_ms = settings.pending_idle_ms
        self._name = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._membership = Membership(settings, self._name)
        self._leases = Leases(on_expiry=self._start_taking_over)
        self._in_hash: set[Delivery] = set()  # these may have fields in the attempts hash
        self._dead_lettered: set[Delivery] = set()
        self._named_sources = settings.sources
        self._unread = dict.fromkeys(self.names.sources, 0)  # as of the last read
        # In order, all that is pending comes before anything new: where that search stands.
        self._taking_over: dict[str, str] = {}
        self._sweeping: dict[str, str] = {}  # where the search for due retries stands
        self._next_sweep = 0.0
        self._are_new_ones_next = False
        self._defers_until = 0.0
        self._known_from = 0.0  # when every other worker will have seen this one's types
        self._is_subscribed = False
        self._retries = {it: Coalescer(partial(self._schedule, it)) for it in self.names.sources}
        self._marks = {it: Coalescer(partial(self._mark, it)) for it in self.names.sources}

    async def subscribe(self) -> None:
        await self.connect()
        async with self.server.using(f"consume {self.source.name} on") as redis:
            for stream in self._named_sources:
                if not await redis.exists(stream):
                    log.warning("the stream %s does not exist yet; is that its name?", stream)
            await self._create_groups(redis)
            for stream in self.names.sources:
                # Fails now if scripts or XPENDING IDLE are barred.
                await self._run(redis, scripts.RECLAIM, stream, self._idle_ms, 0, 0, "-", 0)
            if await self._membership.announce(redis):
                self._known_from = time.monotonic() + self.answers_last
        self._is_subscribed = True

    async def join(self) -> None:
        await asyncio.sleep(self._known_from - time.monotonic())

    async def is_handled(self, event_type: str) -> bool:
        async with self.server.using("ask the group's workers on") as redis:
            others = await self._membership.announce(redis)
        if is_handled := any(event_type in types or ANY_TYPE in types for types in others):
            self._defer(_UNHANDLED_SECONDS)
        return is_handled

    async def fetch(self, limit: int) -> list[Delivery]:
        if not limit:
            return []
        async with self.server.using("read from") as redis:
            if self.source.ordered and not self._membership.is_active:
                await self._activate(redis)
                if not self._membership.is_active:
                    await asyncio.sleep(_STANDBY_SECONDS)
                    return []
            try:
                while self._taking_over:  # The lease may expire meanwhile, which starts it again.
                    if found := await self._search(redis, self._taking_over, limit, 0):
                        return found
                return await self._take_turns(redis, limit) or await self._wait(redis)
            except Exception as error:
                self._start_taking_over()
                if "NOGROUP" not in str(error) and "no longer exists" not in str(error):
                    raise
            log.error(
                "the stream or the group %s was deleted or evicted, with at least %d unread "
                "entries; making it again",
                self.names.group,
                sum(self._unread.values()),
            )
            await self._create_groups(redis)
            return await self._read(redis, limit)

    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        await super().dead_letter(delivery, cause)
        await self._marks[delivery.origin].submit((f"{delivery.id}:dead", 1))
        self._dead_lettered.add(delivery)

    def keeps_progress_of(self, verdict: Verdict) -> bool:
        return True

    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        if done := done_among(verdicts):
            await self._ack(done)
        for verdict in verdicts:
            if verdict.progress:
                await self._note_progress(verdict, verdict.progress)

    async def extend(self) -> None:
        async with self.server.using("renew entries on") as redis:
            await self._membership.announce(redis)
            if self._membership.is_active:
                await self._activate(redis)
            for stream in self.names.sources:
                in_hand = {each.id: each for each in self._leases if each.source == stream}
                ids = list(in_hand)
                for at in range(0, len(ids) or 1, _RENEWED_AT_ONCE):
                    some = ids[at : at + _RENEWED_AT_ONCE]
                    lost = await self._run(redis, scripts.RENEW, stream, self._idle_ms, *some)
                    self._leases.revoke(in_hand[each.decode()] for each in lost)

    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        stream, field = delivery.origin, f"{delivery.id}:alone"
        if is_alone:
            await self._marks[stream].submit((field, int(delivery.crashed_alone_once)))
        else:
            async with self.server.using("write to") as redis:
                await redis.hdel((await self.keys_of(redis, stream))[1], field)

    async def trim(self, seconds: float) -> None:
        async with self.server.using("trim") as redis:
            for stream in self.names.sources:
                while await self._run(redis, scripts.TRIM, stream, int(seconds * 1000)):
                    pass

    async def is_drained(self) -> bool:
        if self.source.ordered and not self._membership.is_active:
            return False
        async with self.server.using("read from") as redis:
            for stream in self.names.sources:
                try:
                    if (await redis.execute_command("XPENDING", stream, self.names.group))[0]:
                        return False
                except ResponseError:
                    return False  # The next fetch makes the group again, or reports the error.
        return not self._taking_over

    async def close(self) -> None:
        self._leases.close()
        try:
            if self._is_subscribed:
                async with self.server.using("hand entries back to") as redis:
                    for stream in self.names.sources:
                        await self._run(redis, scripts.LEAVE, stream)
                    await self._membership.leave(redis)
        finally:
            await super().close()

    async def _ack(self, deliveries: list[Delivery]) -> None:
        dead, in_hash = self._dead_lettered, self._in_hash
        async with self.server.using("acknowledge on") as redis:
            for stream in self.names.sources:
                mine = [each for each in deliveries if each.origin == stream]
                if dead.isdisjoint(mine) and in_hash.isdisjoint(mine):
                    if mine:
                        await redis.xack(stream, self.names.group, *[each.id for each in mine])
                else:
                    arguments = [it for each in mine for it in (each.id, int(each in dead))]
                    await self._run(redis, scripts.ACK, stream, *arguments)
        self._leases.remove(deliveries)
        dead.difference_update(deliveries)
        in_hash.difference_update(deliveries)

    async def _note_progress(self, verdict: Verdict, progress: Progress) -> None:
        """And give the entry up until its delay is over, if it goes back."""
        delivery, stream = verdict.delivery, verdict.delivery.origin
        if verdict.is_in_place:
            self._in_hash.add(delivery)
        else:
            self._in_hash.discard(delivery)
        if verdict.goes_back:
            # First, because a sweep may bring the entry back before this reply is read.
            self._leases.remove([delivery])
            if not verdict.is_timed:
                self._defer(_SHARING_SECONDS)
        delay = math.ceil(verdict.delay * 1000) if verdict.goes_back else ""
        entry = delivery.id, progress.attempt - 1, delivery.crashes, progress.text(), delay
        if delivery.revoked or await self._retries[stream].submit(entry):
            return
        # Its producer has trimmed the stream, and this is the only copy left.
        copy = wire.copy_for(self.names.group, delivery.receipt, delivery.fallback_id)
        async with self.server.using("schedule a retry on") as redis:
            await redis.xadd(stream, copy)
            await self._run(redis, scripts.ACK, stream, delivery.id, 0)

    async def _schedule(self, stream: str, retries: list[tuple[object, ...]]) -> list[int]:
        async with self.server.using("schedule a retry on") as redis:
            arguments = self._idle_ms, *chain.from_iterable(retries)
            return list(await self._run(redis, scripts.REDELIVER, stream, *arguments))

    async def _mark(self, stream: str, fields: list[tuple[str, int]]) -> list[None]:
        async with self.server.using("write to") as redis:
            await self._run(redis, scripts.MARK, stream, *chain.from_iterable(fields))
        return [None] * len(fields)

    async def _activate(self, redis: Any) -> None:
        if not await self._membership.activate(redis):
            self._leases.expire()
        self._leases.expire_at(self._membership.active_until)

    def _defer(self, seconds: float) -> None:
        self._defers_until = max(self._defers_until, time.monotonic() + seconds)

    def _start_taking_over(self) -> None:
        if self.source.ordered:
            self._taking_over = dict.fromkeys(self.names.sources, "-")

    async def _create_groups(self, redis: Any) -> None:
        for stream in self.names.sources:
            try:
                # Asked first, since a server at maxmemory refuses even to try to create one.
                await redis.execute_command("XPENDING", stream, self.names.group, "-", "+", 1)
                continue
            except ResponseError as error:
                if "NOGROUP" not in str(error):
                    raise
            try:
                await redis.xgroup_create(stream, self.names.group, id="0", mkstream=True)
            except ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise
            else:  # A deleted group may have left its counts behind.
                await redis.delete((await self.keys_of(redis, stream))[1])

    async def _take_turns(self, redis: Any, limit: int) -> list[Delivery]:
        """New entries get every other fetch, and a retries' fetch is only half as large."""
        are_new_ones_next, self._are_new_ones_next = self._are_new_ones_next, False
        if are_new_ones_next and (found := await self._read(redis, limit)):
            return found
        return await self._sweep(redis, limit) or await self._read(redis, limit)

    async def _sweep(self, redis: Any, limit: int) -> list[Delivery]:
        if (began := time.monotonic()) < self._next_sweep:
            return []
        if not self._sweeping:
            # What a worker has handed back is older than anything new of its keys.
            everywhere = dict.fromkeys(self._in_turn(), "-")
            if found := await self._search(redis, everywhere, limit, scripts.HANDED_BACK_IDLE_MS):
                return found
            self._sweeping = dict.fromkeys(self._in_turn(), "-")
        found = await self._search(redis, self._sweeping, max(limit // 2, 1), self._idle_ms)
        self._are_new_ones_next = bool(found)
        if not self._sweeping:
            # At random, or one worker could always be first, even for types that it cannot handle.
            pause = _SWEEP_SECONDS * random.uniform(0.5, 1.5)  # noqa: S311
            pause = max(pause, min(5 * pause, self._defers_until - began))
            # Redis looks through all that is pending, which in a long outage may be millions.
            self._next_sweep = began + min(max(10 * (time.monotonic() - began), pause), 2)
        return found

    async def _search(
        self, redis: Any, starts: dict[str, str], limit: int, idle_ms: int
    ) -> list[Delivery]:
        """Claim pending entries that have been idle for so long. `starts` has the streams that are
        left to search, each with where to go on.
        """
        # One stream's at a time: if the next one failed, these would be leased but never run.
        while starts:
            stream, start = next(iter(starts.items()))
            arguments = self._idle_ms, limit, _FETCH_BYTES, start, idle_ms
            last, entries = await self._run(redis, scripts.RECLAIM, stream, *arguments)
            if last:
                starts[stream] = f"({last.decode()}"
            else:
                del starts[stream]
            if found := list(self._reclaimed(stream, entries)):
                self._leases.add(found)
                self._in_hash.update(found)
                return found
        return []

    def _reclaimed(self, stream: str, entries: list[Any]) -> Iterator[Delivery]:
        for raw_id, fields, crashes, failed, alone, progress in entries:
            in_hand = self._leases.get(stream, entry_id := raw_id.decode())
            if not fields:
                log.error("%s was trimmed from %s before it was handled", entry_id, stream)
            # An entry that was dead-lettered comes back only if it has been replayed since.
            elif not in_hand or in_hand in self._dead_lettered:
                delivery = wire.delivery_of(stream, entry_id, pairs(fields))
                delivery.attempt, delivery.crashes = failed + 1, crashes
                if crashes:
                    delivery.crashed_alone, delivery.crashed_alone_once = alone > 1, alone == 1
                delivery.progress = progress_in(progress)
                yield delivery

    async def _read(self, redis: Any, limit: int) -> list[Delivery]:
        for stream in self._in_turn():
            entries, missed, unread = await self._run(
                redis, scripts.READ, stream, limit, _FETCH_BYTES
            )
            self._unread[stream] = unread
            if missed:
                log.error(
                    "%d entries were trimmed from %s before the group %s had read them",
                    missed,
                    stream,
                    self.names.group,
                )
            if entries:
                return self._lease(stream, entries)
        return []

    async def _wait(self, redis: Any) -> list[Delivery]:
        """For the next new entry."""
        streams = self.names.sources
        if len(streams) > 1 and self.has_slots:  # One command cannot wait for several slots.
            await asyncio.sleep(_SWEEP_SECONDS / 5)
            return []
        member = "GROUP", self.names.group, self._name
        limits = "COUNT", 1, "BLOCK", int(_SWEEP_SECONDS * 1000)
        places = "STREAMS", *streams, *[">"] * len(streams)
        reply = await redis.execute_command("XREADGROUP", *member, *limits, *places)
        return [it for name, entries in reply or () for it in self._lease(name.decode(), entries)]

    def _lease(self, stream: str, entries: list[Any]) -> list[Delivery]:
        found = [wire.delivery_of(stream, raw.decode(), pairs(fields)) for raw, fields in entries]
        self._leases.add(found)
        return found

    def _in_turn(self) -> list[str]:
        """The streams, starting with another one each time, so that none is starved."""
        first = next(iter(self._unread))
        self._unread[first] = self._unread.pop(first)
        return list(self._unread)

    async def _run(self, redis: Any, script: Script, stream: str, *arguments: object) -> Any:
        keys = await self.keys_of(redis, stream)
        return await script.run(redis, keys, self.names.group, self._name, *arguments)
