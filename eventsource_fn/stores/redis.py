"""Dedupe records as Redis strings that expire."""

from __future__ import annotations

from ..brokers.address import Address
from ..brokers.redis.client import Script, Server
from ..engine.dedupe import Status

_CLAIM = Script("""
local holder = redis.call('GET', KEYS[1])
if holder == 'done' then return 'done' end
if holder and holder ~= ARGV[1] then return 'busy' end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 'claimed'
""")
_RELEASE = Script("if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end")


class RedisStore:
    def __init__(self, address: Address) -> None:
        self._server = Server(address)

    async def claim(self, key: str, token: str, seconds: float) -> Status:
        async with self._server.using("take a dedupe claim on") as redis:
            return Status(
                (await _CLAIM.run(redis, [_name(key)], token, int(seconds * 1000))).decode()
            )

    async def record(self, key: str, seconds: float) -> None:
        async with self._server.using("write a dedupe record to") as redis:
            await redis.set(_name(key), "done", px=int(seconds * 1000))

    async def release(self, key: str, token: str) -> None:
        async with self._server.using("release a dedupe claim on") as redis:
            await _RELEASE.run(redis, [_name(key)], token)

    async def close(self) -> None:
        await self._server.close()


def _name(key: str) -> str:
    return f"eventsource-fn:dedupe:{key}"
