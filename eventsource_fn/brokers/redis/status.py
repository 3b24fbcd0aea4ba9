"""A group's counts, from its stream's own."""

from __future__ import annotations

import time
from typing import Any

from ...app.text import one_line
from ..letters import as_text
from ..port import Inspector, Status
from . import scripts
from .client import pairs
from .sender import RedisSender

_UNREAD = {b"last-delivered-id": b"0-0", b"pending": 0}  # how a group starts


class RedisStatus(RedisSender, Inspector):
    async def backlog(self) -> int:
        async with self.server.using("read from") as redis:
            total = 0
            for stream in self.names.sources:
                info = (await self._groups(redis, stream)).get(self.names.group, _UNREAD)
                total += info[b"pending"] + await _unread(redis, stream, info)
        return total

    async def status(self) -> Status:
        group, note = self.names.group, None
        unread = in_hand = waiting = 0
        times: list[float] = []
        workers: set[bytes] = set()
        async with self.server.using("read from") as redis:
            call = redis.execute_command
            for stream in self.names.sources:
                groups = await self._groups(redis, stream)
                info = groups.get(group, _UNREAD)
                if info is _UNREAD:
                    others = f"; it has {one_line(', '.join(groups))}" * bool(groups)
                    note = f"no worker of {one_line(group)} has been on {one_line(stream)}{others}"
                unread += await _unread(redis, stream, info)
                after = b"(" + info[b"last-delivered-id"]
                ids = [it[0] for it in await call("XRANGE", stream, after, "+", "COUNT", 1)]
                if info[b"pending"]:
                    _, first, _, owners = await call("XPENDING", stream, group)
                    counts = {as_text(name): int(count) for name, count in owners or ()}
                    waiting += counts.pop(scripts.WAITING, 0)
                    in_hand += sum(counts.values())
                    ids += [first] if first else []
                times += [int(each.partition(b"-")[0]) / 1000 for each in ids]
                key = self.names.workers_of(stream)
                workers.update(await scripts.LIVE_WORKERS.run(redis, [key], "", 0))
            letters = await _count(redis, self.names.dlq, b"-", group)
        return Status(
            backlog=unread,
            in_hand=in_hand,
            waiting_retries=waiting,
            dead_letters=letters,
            oldest_age=time.time() - min(times) if times else None,
            workers=len(workers),
            note=note,
        )

    async def _groups(self, redis: Any, stream: str) -> dict[str, Any]:
        flat = await scripts.GROUPS.run(redis, [stream])
        return {as_text(info[b"name"]): info for info in map(pairs, flat)}


async def _unread(redis: Any, stream: str, info: dict[bytes, Any]) -> int:
    length: int = await redis.xlen(stream)
    if info[b"last-delivered-id"] == b"0-0":
        return length
    if info.get(b"lag") is not None:  # It also counts what has been trimmed unread.
        return min(int(info[b"lag"]), length)
    # Redis 6 keeps no such count, and later versions lose it when an entry is deleted.
    return await _count(redis, stream, b"(" + info[b"last-delivered-id"], "")


async def _count(redis: Any, stream: str, start: bytes, group: str) -> int:
    total = 0
    while True:
        count, last = await scripts.COUNT.run(redis, [stream], start, group)
        if not last:
            return total
        total, start = total + count, b"(" + last
