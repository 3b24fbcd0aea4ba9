"""Dedupe records as Redis strings that expire."""

from __future__ import annotations

from ..brokers.address import Address
from ..brokers.redis.client import Script, Server
from ..engine.dedupe import Status

_CLAIM = Script("""
local holder = redis.call('GET', KEYS[1])
if holder == 'done' then return {redis.call('GET', KEYS[2])} end
if holder and holder ~= ARGV[1] then return 'busy' end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 'claimed'
""")
_RECORD = Script("""
redis.call('SET', KEYS[1], 'done', 'PX', ARGV[1])
if ARGV[2] ~= '' then redis.call('SET', KEYS[2], ARGV[2], 'PX', ARGV[1]) end
""")
_RELEASE = Script("if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end")


class RedisStore:
    def __init__(self, address: Address) -> None:
        self._server = Server(address)

    async def claim(self, key: str, token: str, seconds: float) -> Status | str:
        async with self._server.using("take a dedupe claim on") as redis:
            reply = await _CLAIM.run(redis, _names(key), token, int(seconds * 1000))
        if isinstance(reply, list):
            return str(reply[0].decode()) if reply[0] else Status.DONE
        return Status(reply.decode())

    async def record(self, key: str, seconds: float, fingerprint: str = "") -> None:
        async with self._server.using("write a dedupe record to") as redis:
            await _RECORD.run(redis, _names(key), int(seconds * 1000), fingerprint)

    async def release(self, key: str, token: str) -> None:
        async with self._server.using("release a dedupe claim on") as redis:
            await _RELEASE.run(redis, _names(key), token)

    async def close(self) -> None:
        await self._server.close()


def _names(key: str) -> tuple[str, str]:
    """The fingerprint has a key of its own, since a worker of 0.1 takes any value but `done` for a
    claim. The braces put it into the record's slot of a cluster.
    """
    name = f"eventsource-fn:dedupe:{key}"
    return name, f"eventsource-fn:dedupe:fields:{{{name}}}"
