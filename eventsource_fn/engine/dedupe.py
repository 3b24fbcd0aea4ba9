"""The claim-then-record protocol behind `dedupe`, and its in-memory store."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import time
from enum import Enum
from typing import Protocol

from ..app.errors import BrokerError, ClaimedElsewhereError, ReusedIdError, StoreUnreachableError
from ..app.text import describe, one_line
from .tasks import Task, Tasks

log = logging.getLogger("eventsource_fn")

# A claim is renewed while its handler runs, so this is only how long a dead worker's lasts.
CLAIM_SECONDS = 30.0
STORE_TIMEOUT = 10.0


class Status(Enum):
    CLAIMED = "claimed"
    BUSY = "busy"
    DONE = "done"


class DedupeStore(Protocol):
    """A request that takes longer than `STORE_TIMEOUT` raises `TimeoutError`."""

    async def claim(self, key: str, token: str, seconds: float) -> Status | str:
        """Atomically take a free or expired key, or extend the claim that `token` holds.

        For a record that has a fingerprint, it returns that in place of `DONE`.
        """

    async def record(self, key: str, seconds: float, fingerprint: str = "") -> None: ...

    async def release(self, key: str, token: str) -> None:
        """Free the key, but only if `token` still holds it."""

    async def close(self) -> None: ...


class Claims:
    """The claims that a service holds. One task renews them all, since a task each is slow."""

    def __init__(self, store: DedupeStore, tasks: Tasks) -> None:
        self.store, self.tasks = store, tasks
        self._held: dict[Claim, float] = {}  # and when each was taken or last renewed
        self._renewer: Task | None = None

    def keep(self, claim: Claim) -> None:
        self._held[claim] = time.monotonic()
        if self._renewer is None:
            self._renewer = contextvars.Context().run(self.tasks.start, self._keep_renewing())

    def let_go(self, claim: Claim) -> None:
        self._held.pop(claim, None)

    async def _keep_renewing(self) -> None:
        while self._held:
            await asyncio.sleep(CLAIM_SECONDS / 30)
            now = time.monotonic()
            for claim, since in list(self._held.items()):
                if now - since > CLAIM_SECONDS / 3:
                    self._held[claim] = now
                    claim.renew()
        self._renewer = None


class Claim:
    def __init__(self, claims: Claims, key: str, event_id: str = "", fingerprint: str = "") -> None:
        self._event_id = event_id
        self._fingerprint = fingerprint
        self._claims = claims
        self._store = claims.store
        self._key = key
        self._token = os.urandom(16).hex()
        self._renewal: Task | None = None

    async def take(self) -> bool:
        """False if the handler has already succeeded for this key."""
        try:
            status = await self._store.claim(self._key, self._token, CLAIM_SECONDS)
        except Exception as error:
            # The store may have taken it, and only the answer was lost.
            self._claims.tasks.start(self._free())
            if isinstance(error, BrokerError | TimeoutError):
                raise StoreUnreachableError(describe(error)) from None
            raise
        if status is Status.CLAIMED:
            self._claims.keep(self)
            return True
        if status is Status.BUSY:
            raise ClaimedElsewhereError("another worker is running this handler for the same key")
        if isinstance(status, str) and not _is_same(status, self._fingerprint or status):
            raise ReusedIdError(
                f"another event with the id {one_line(self._event_id)} has been handled, with "
                "other fields: if that is not the event's own id, name the right one with id_field="
            )
        return False

    def renew(self) -> None:
        if self._renewal is None or self._renewal.done():
            self._renewal = self._claims.tasks.start(self._renew())

    async def record(self, seconds: float) -> None:
        """The handler has succeeded, and failing it now would only repeat its side effect."""
        self._stop_renewing()
        try:
            await self._store.record(self._key, seconds, self._fingerprint)
        except Exception as error:
            log.warning("a dedupe record was not written: %s", describe(error))

    async def release(self) -> None:
        self._stop_renewing()
        await self._free(logging.WARNING)

    async def _free(self, level: int = logging.DEBUG) -> None:
        try:
            await self._store.release(self._key, self._token)
        except Exception as error:
            log.log(level, "a dedupe claim was left to expire: %s", describe(error))

    def _stop_renewing(self) -> None:
        self._claims.let_go(self)
        if self._renewal:
            self._renewal.cancel()

    async def _renew(self) -> None:
        try:
            await self._store.claim(self._key, self._token, CLAIM_SECONDS)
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
