"""Dedupe records and progress as Redis strings that expire."""

from __future__ import annotations

import asyncio
from functools import partial
from itertools import chain
from typing import Any

from ..brokers.address import Address
from ..brokers.redis.client import Script, Server, replies_of
from ..concurrency.coalescing import Coalescer
from ..engine.dedupe import STORE_TIMEOUT, Status

_Arguments = tuple[tuple[str, str], tuple[str, int]]  # two keys, and a value and its time in ms

_PROGRESS = "eventsource-fn:progress:"

# These two take two keys and two arguments for each event, and return a reply for each.
_CLAIM = Script("""
local replies = {}
for i = 1, #KEYS, 2 do
  local holder, reply = redis.call('GET', KEYS[i]), 'claimed'
  if holder == 'done' then
    reply = {redis.call('GET', KEYS[i + 1])}
  elseif holder and holder ~= ARGV[i] then
    reply = 'busy'
  else
    redis.call('SET', KEYS[i], ARGV[i], 'PX', ARGV[i + 1])
  end
  table.insert(replies, reply)
end
return replies
""")
_RECORD = Script("""
local replies = {}
for i = 1, #KEYS, 2 do
  redis.call('SET', KEYS[i], 'done', 'PX', ARGV[i + 1])
  if ARGV[i] ~= '' then redis.call('SET', KEYS[i + 1], ARGV[i], 'PX', ARGV[i + 1]) end
  table.insert(replies, 1)
end
return replies
""")
_RELEASE = Script("if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end")


class RedisStore:
    def __init__(self, address: Address) -> None:
        self._server = Server(address)
        self._claims = Coalescer(partial(self._run, _CLAIM, "take a dedupe claim on"))
        self._records = Coalescer(partial(self._run, _RECORD, "write a dedupe record to"))
        self._progress = Coalescer(self._run_commands)

    async def claim(self, key: str, token: str, seconds: float) -> Status | str:
        reply = await self._claims.submit((_names(key), (token, int(seconds * 1000))))
        if isinstance(reply, list):
            return str(reply[0].decode()) if reply[0] else Status.DONE
        return Status.CLAIMED if reply == b"claimed" else Status.BUSY

    async def record(self, key: str, seconds: float, fingerprint: str = "") -> None:
        await self._records.submit((_names(key), (fingerprint, int(seconds * 1000))))

    async def release(self, key: str, token: str) -> None:
        async with (
            asyncio.timeout(STORE_TIMEOUT),
            self._server.using("release a dedupe claim on") as redis,
        ):
            await _RELEASE.run(redis, _names(key), token)

    async def read_progress(self, key: str) -> str | None:
        reply = await self._progress.submit(("GET", f"{_PROGRESS}{key}"))
        return reply.decode() if reply else None

    async def write_progress(self, key: str, text: str | None, seconds: float) -> None:
        name = f"{_PROGRESS}{key}"
        command = ("SET", name, text, "PX", int(seconds * 1000)) if text else ("DEL", name)
        await self._progress.submit(command)

    async def close(self) -> None:
        await self._server.close()

    async def _run_commands(self, commands: list[tuple[object, ...]]) -> list[Any]:
        async with asyncio.timeout(STORE_TIMEOUT), self._server.using("keep progress on") as redis:
            pipeline = redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return await replies_of(pipeline)

    async def _run(self, script: Script, action: str, events: list[_Arguments]) -> list[Any]:
        keys, values = zip(*events, strict=True)
        async with asyncio.timeout(STORE_TIMEOUT), self._server.using(action) as redis:
            if len(events) == 1 or not await self._server.has_slots(keys[0][0]):
                return list(await script.run(redis, [*chain(*keys)], *chain(*values)))
        alone = (self._run(script, action, [each]) for each in events)
        replies = await asyncio.gather(*alone, return_exceptions=True)
        return [it[0] if isinstance(it, list) else it for it in replies]


def _names(key: str) -> tuple[str, str]:
    """The fingerprint has a key of its own, since a worker of 0.1 takes any value but `done` for a
    claim. The braces put it into the record's slot of a cluster.
    """
    name = f"eventsource-fn:dedupe:{key}"
    return name, f"eventsource-fn:dedupe:fields:{{{name}}}"
