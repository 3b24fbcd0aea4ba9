"""What the workers of a group tell each other: the types that they handle, and who is active."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from contextlib import suppress
from typing import Any

from aiormq.exceptions import ChannelAccessRefused, ChannelLockedResource, ChannelNotFoundEntity

from ...app.errors import BrokerError, FatalBrokerError
from ...app.ids import derived_id
from ...app.routes import ANY_TYPE
from ..port import Settings
from . import wire
from .link import Link
from .queues import CLASSIC, Queues, never_called

log = logging.getLogger("eventsource_fn")

_MARKER = CLASSIC | {"x-expires": 600_000}
_STANDBY_SECONDS = 0.5
_LONGEST_GAP = 5.0  # A postponed event has its marker looked at every 2 s.


class Membership:
    """A worker is a consumer of an empty marker queue for each type that it handles."""

    def __init__(self, settings: Settings, queues: Queues, inbound: Link) -> None:
        self._settings = settings
        self._names = wire.Names(settings)
        self._queues = queues
        self._inbound = inbound
        self._announced: list[str] = []
        self._deserted_at: dict[str, tuple[float, float]] = {}  # since when, and the last look
        self._is_standing_by = False
        self.is_active = False

    async def announce(self, connection: Any) -> None:
        """Once on each new connection."""
        self.is_active = False
        markers = [self._marker(name) for name in sorted(self._settings.types)]
        for _ in range(3):  # A worker that is leaving may delete a marker between the two steps.
            if not all([await self._queues.declare_if_allowed(it, _MARKER) for it in markers]):
                break
            with (
                self._settings.address.failing_to("announce this worker on"),
                suppress(ChannelNotFoundEntity, ChannelAccessRefused),
            ):
                channel = await connection.channel()
                for marker in markers:
                    await channel.basic_consume(marker, never_called, no_ack=True)
                self._announced = markers
                return
        log.warning(
            "this user may not declare and read %s.handles.*, so other workers cannot know its "
            "types: in a rolling deploy, an older one may skip them",
            self._names.queue,
        )

    async def is_handled(self, event_type: str) -> bool:
        return await self._is_in_use(event_type) or await self._is_in_use(ANY_TYPE)

    async def activate(self) -> bool:
        """Become the active worker if no other is. Its exclusive queues go with its connection."""
        if not self.is_active:
            if await self._has_the_locks() and await self._is_the_only_consumer():
                if self._is_standing_by:
                    log.info("now active")
                # The last worker's messages may still be on their way back to the queue's head.
                await asyncio.sleep(_STANDBY_SECONDS / 2)
                self.is_active, self._is_standing_by = True, False
            else:
                if not self._is_standing_by:
                    log.info("standing by, while another worker is active")
                self._is_standing_by = True
                await asyncio.sleep(_STANDBY_SECONDS)
        return self.is_active

    async def leave(self) -> None:
        """After the connection has closed."""
        with suppress(BrokerError):
            for marker in self._announced:
                await self._queues.delete_if_unused(marker)

    def _marker(self, event_type: str) -> str:
        readable = re.sub(r"[^\w.-]", "_", event_type[:40], flags=re.ASCII)
        return f"{self._names.queue}.handles.{readable}.{derived_id(event_type)[:8]}"

    async def _is_in_use(self, event_type: str) -> bool:
        marker = self._marker(event_type)
        found = await self._queues.look_up(marker)
        if found is None or found.consumer_count:
            self._deserted_at.pop(marker, None)
            return found is not None
        # Its workers did not stop cleanly, so they may be restarting or reconnecting.
        now = time.monotonic()
        since, last_look = self._deserted_at.get(marker, (now, now))
        since = since if now - last_look < _LONGEST_GAP else now  # It may have been in use since.
        self._deserted_at[marker] = since, now
        if now - since < self._settings.pending_idle_ms / 1000:
            return True
        await self._queues.delete_if_unused(marker)
        del self._deserted_at[marker]
        return False

    async def _has_the_locks(self) -> bool:
        async with self._inbound.aside("become the active worker on") as channel:
            for source in sorted(self._names.sources):
                try:
                    await channel.queue_declare(f"{source}.active", exclusive=True)
                except ChannelLockedResource:
                    return False
                except ChannelAccessRefused:
                    raise FatalBrokerError(
                        f"ordered=True needs the permission to configure {source}.active"
                    ) from None
        return True

    async def _is_the_only_consumer(self) -> bool:
        """A worker with no `ordered=True` takes no lock."""
        found = [await self._queues.look_up(source) for source in self._names.sources]
        return not any(each is not None and each.consumer_count for each in found)
