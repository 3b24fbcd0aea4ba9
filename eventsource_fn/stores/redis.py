"""Dedupe records as Redis strings that expire."""

from __future__ import annotations

from ..brokers.address import Address
from ..brokers.redis.client import make_client
from ..engine.dedupe import Status

_CLAIM = """
local holder = redis.call('GET', KEYS[1])
if holder == 'done' then return 'done' end
if holder and holder ~= ARGV[1] then return 'busy' end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 'claimed'
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class RedisStore:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._redis = make_client(address)
        self._claim = self._redis.register_script(_CLAIM)
        self._release = self._redis.register_script(_RELEASE)

    async def claim(self, key: str, token: str, seconds: float) -> Status:
        with self._address.failing_to("take a dedupe claim on"):
            return Status((await self._claim([_name(key)], [token, int(seconds * 1000)])).decode())

    async def record(self, key: str, seconds: float) -> None:
        with self._address.failing_to("write a dedupe record to"):
            await self._redis.set(_name(key), "done", px=int(seconds * 1000))

    async def release(self, key: str, token: str) -> None:
        with self._address.failing_to("release a dedupe claim on"):
            await self._release([_name(key)], [token])

    async def close(self) -> None:
        await self._redis.aclose()


def _name(key: str) -> str:
    return f"eventsource-fn:dedupe:{key}"
