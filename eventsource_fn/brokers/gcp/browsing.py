"""Look through a subscription, which Pub/Sub can only do by lending out its messages."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from datetime import UTC, datetime

from ...app.errors import BrokerError
from . import wire
from .client import SHORTEST_DEADLINE, Client

_PAGE = 500
_PULL_SECONDS = 5.0
_MOST_FRUITLESS = 3  # A pull may come back empty although there are messages.


class Browser:
    def __init__(self, client: Client, subscription: str) -> None:
        self._client, self._subscription = client, subscription
        self._lent: dict[str, str] = {}  # each message's ack id

    async def pages(self) -> AsyncGenerator[list[wire.Record]]:
        """Each message once. They stay hidden until the end, or for 10 s after a kill."""
        client, began = self._client, datetime.now(UTC)
        seen: set[str] = set()
        fruitless, renewing = 0, asyncio.create_task(self._keep_hiding())
        try:
            while fruitless < (1 if client.emulator else _MOST_FRUITLESS):
                records = await client.pull(self._subscription, _PAGE, _PULL_SECONDS)
                self._lent |= {each.id: each.ack_id for each in records}
                fresh = list({it.id: it for it in records if it.id not in seen}.values())
                seen.update(each.id for each in fresh)
                # New ones may never stop coming, so they are no reason to go on.
                has_old = any(it.published_at and it.published_at < began for it in fresh)
                fruitless = 0 if has_old else fruitless + 1
                yield sorted(fresh, key=lambda it: it.published_at or began)
        finally:
            renewing.cancel()
            await self._hide(0)
            self._lent.clear()

    async def remove(self, records: list[wire.Record]) -> None:
        await self._client.acknowledge(self._subscription, [self._lent[it.id] for it in records])
        for each in records:
            del self._lent[each.id]

    async def _keep_hiding(self) -> None:
        while True:
            await asyncio.sleep(SHORTEST_DEADLINE / 3)
            with suppress(BrokerError):
                await self._hide(SHORTEST_DEADLINE)

    async def _hide(self, seconds: int) -> None:
        await self._client.hide(self._subscription, list(self._lent.values()), seconds)
