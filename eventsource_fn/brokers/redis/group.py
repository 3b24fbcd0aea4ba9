"""What the workers of a group tell each other: the types that they handle, and who is active."""

from __future__ import annotations

import logging
import time
from typing import Any

import msgspec

from ..port import Settings
from . import scripts, wire

log = logging.getLogger("eventsource_fn")


class Membership:
    def __init__(self, settings: Settings, consumer: str) -> None:
        names = wire.Names(settings)
        self._keys = [names.workers_of(stream) for stream in sorted(names.sources)]
        self._consumer = consumer
        self._lease_ms = settings.pending_idle_ms
        self._types = msgspec.json.encode(sorted(settings.types))
        self.active_until = 0.0
        self._is_standing_by = False

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self.active_until

    async def announce(self, redis: Any) -> list[set[str]]:
        """The types of each other live worker."""
        others = []
        for key in self._keys:
            others += await scripts.ANNOUNCE.run(
                redis, [key], self._consumer, self._lease_ms, self._types
            )
        return [msgspec.json.decode(each, type=set[str]) for each in others]

    async def activate(self, redis: Any) -> bool:
        """Become or stay the active worker, if no other is. True if it has been so throughout."""
        requested_at, answers = time.monotonic(), []
        for key in self._keys:
            answers.append(await scripts.ACTIVATE.run(redis, [key], self._consumer, self._lease_ms))
            if not answers[-1]:
                break
        # It stops reading a little before its lease ends, and so before another can start.
        self.active_until = requested_at + self._lease_ms / 1200 if answers[-1] else 0.0
        if self._is_standing_by != (not answers[-1]):
            self._is_standing_by = not answers[-1]
            log.info("now active" if answers[-1] else "standing by, while another worker is active")
        return set(answers) == {2}

    async def leave(self, redis: Any) -> None:
        for key in self._keys:
            await scripts.ACTIVATE.run(redis, [key], self._consumer, 0)
            await redis.hdel(key, self._consumer)
