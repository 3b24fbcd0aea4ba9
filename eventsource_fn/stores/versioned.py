"""A store whose only condition on a write is the version that was read."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from datetime import UTC, datetime, timedelta
from typing import Any

from ..brokers.address import Address
from ..engine.dedupe import Status

Row = dict[str, Any]  # holder, expires_at, and a record's fingerprint or a message's progress

_DONE = "done"


class VersionedStore(ABC):
    def __init__(self, address: Address) -> None:
        self.address = address
        self._progress_requests = asyncio.Semaphore(32)  # A batch may have thousands of messages.

    async def claim(self, key: str, token: str, seconds: float) -> Status | str:
        with self.address.failing_to("take a dedupe claim on"):
            if await self.create(key, _row(token, seconds)):
                return Status.CLAIMED
            if (found := await self.read(key)) is None:
                return Status.BUSY  # It was released a moment ago, and is asked for again.
            row, version = found
            if row["holder"] == token or row["expires_at"] < datetime.now(UTC):
                is_taken = await self.replace(key, _row(token, seconds), version)
                return Status.CLAIMED if is_taken else Status.BUSY
        return (row["fingerprint"] or Status.DONE) if row["holder"] == _DONE else Status.BUSY

    async def record(self, key: str, seconds: float, fingerprint: str = "") -> None:
        with self.address.failing_to("write a dedupe record to"):
            await self.put(key, _row(_DONE, seconds, fingerprint))

    async def release(self, key: str, token: str) -> None:
        with self.address.failing_to("release a dedupe claim on"):
            if (found := await self.read(key)) and found[0]["holder"] == token:
                await self.delete(key, found[1])

    async def read_progress(self, key: str) -> str | None:
        with self.address.failing_to("read progress from"):
            async with self._progress_requests:
                found = await self.read(key)
        return (
            found[0]["progress"] if found and found[0]["expires_at"] > datetime.now(UTC) else None
        )

    async def write_progress(self, key: str, text: str | None, seconds: float) -> None:
        with self.address.failing_to("write progress to"):
            async with self._progress_requests:
                if text:
                    await self.put(key, _row("progress", seconds) | {"progress": text})
                elif found := await self.read(key):
                    await self.delete(key, found[1])

    @abstractmethod
    async def create(self, key: str, row: Row) -> bool:
        """False if there is one already."""

    @abstractmethod
    async def read(self, key: str) -> tuple[Row, Any] | None:
        """With its version."""

    @abstractmethod
    async def replace(self, key: str, row: Row, version: Any) -> bool:
        """False if it has changed or gone."""

    @abstractmethod
    async def put(self, key: str, row: Row) -> None: ...

    @abstractmethod
    async def delete(self, key: str, version: Any) -> None:
        """Unless it has changed."""


def _row(holder: str, seconds: float, fingerprint: str = "") -> Row:
    expires_at = datetime.now(UTC) + timedelta(seconds=seconds)
    return {"holder": holder, "expires_at": expires_at, "fingerprint": fingerprint}
