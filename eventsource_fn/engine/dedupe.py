"""The claim-then-record protocol behind `dedupe`, and its in-memory store."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from enum import Enum
from typing import Protocol

from ..app.errors import BrokerError, ClaimedElsewhereError, ReusedIdError, StoreUnreachableError
from ..app.text import describe, one_line
from .tasks import Tasks

log = logging.getLogger("eventsource_fn")

# A claim is renewed while its handler runs, so this is only how long a dead worker's lasts.
CLAIM_SECONDS = 30.0
_STORE_TIMEOUT = 10.0


class Status(Enum):
    CLAIMED = "claimed"
    BUSY = "busy"
    DONE = "done"


class DedupeStore(Protocol):
    async def claim(self, key: str, token: str, seconds: float) -> Status | str:
        """Atomically take a free or expired key, or extend the claim that `token` holds.

        For a record that has a fingerprint, it returns that in place of `DONE`.
        """

    async def record(self, key: str, seconds: float, fingerprint: str = "") -> None: ...

    async def release(self, key: str, token: str) -> None:
        """Free the key, but only if `token` still holds it."""

    async def close(self) -> None: ...


class Claim:
    def __init__(
        self, store: DedupeStore, key: str, tasks: Tasks, event_id: str = "", fingerprint: str = ""
    ) -> None:
        self._event_id = event_id
        self._fingerprint = fingerprint
        self._tasks = tasks
        self._store = store
        self._key = key
        self._token = uuid.uuid4().hex
        self._renewal: asyncio.Task[None] | None = None

    async def take(self) -> bool:
        """False if the handler has already succeeded for this key."""
        try:
            status = await self._claim()
        except Exception as error:
            # The store may have taken it, and only the answer was lost.
            self._tasks.start(self._free())
            if isinstance(error, BrokerError | TimeoutError):
                raise StoreUnreachableError(describe(error)) from None
            raise
        if status is Status.BUSY:
            raise ClaimedElsewhereError("another worker is running this handler for the same key")
        if isinstance(status, str) and not _is_same(status, self._fingerprint or status):
            raise ReusedIdError(
                f"another event with the id {one_line(self._event_id)} has been handled, with "
                "other fields: if that is not the event's own id, name the right one with id_field="
            )
        if status is Status.CLAIMED:
            self._renewal = self._tasks.start(self._renew())
        return status is Status.CLAIMED

    async def record(self, seconds: float) -> None:
        """The handler has succeeded, and failing it now would only repeat its side effect."""
        self._stop_renewing()
        try:
            async with asyncio.timeout(_STORE_TIMEOUT):
                await self._store.record(self._key, seconds, self._fingerprint)
        except Exception as error:
            log.warning("a dedupe record was not written: %s", describe(error))

    async def release(self) -> None:
        self._stop_renewing()
        await self._free(logging.WARNING)

    async def _free(self, level: int = logging.DEBUG) -> None:
        try:
            async with asyncio.timeout(_STORE_TIMEOUT):
                await self._store.release(self._key, self._token)
        except Exception as error:
            log.log(level, "a dedupe claim was left to expire: %s", describe(error))

    def _stop_renewing(self) -> None:
        if self._renewal:
            self._renewal.cancel()

    async def _claim(self) -> Status | str:
        async with asyncio.timeout(_STORE_TIMEOUT):
            return await self._store.claim(self._key, self._token, CLAIM_SECONDS)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(CLAIM_SECONDS / 3)
            try:
                await self._claim()
            except Exception as error:
                log.warning("a dedupe claim could not be renewed: %s", describe(error))


def _is_same(recorded: str, fingerprint: str) -> bool:
    return not set(recorded.split()).isdisjoint(fingerprint.split())


class MemoryStore:
    def __init__(self) -> None:
        self._claims: dict[str, tuple[str, float]] = {}
        self._records: dict[str, tuple[str, float]] = {}

    async def claim(self, key: str, token: str, seconds: float) -> Status | str:
        now = time.monotonic()
        fingerprint, expiry = self._records.get(key, ("", 0))
        if expiry > now:
            return fingerprint or Status.DONE
        holder, expiry = self._claims.get(key, (token, 0))
        if holder != token and expiry > now:
            return Status.BUSY
        self._claims[key] = token, now + seconds
        return Status.CLAIMED

    async def record(self, key: str, seconds: float, fingerprint: str = "") -> None:
        self._claims.pop(key, None)
        self._records[key] = fingerprint, time.monotonic() + seconds

    async def release(self, key: str, token: str) -> None:
        if self._claims.get(key, ("", 0))[0] == token:
            del self._claims[key]

    async def close(self) -> None:
        pass
