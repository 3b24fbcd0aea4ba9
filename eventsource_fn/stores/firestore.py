"""Dedupe records as Firestore documents, each named by its key."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from google.api_core.exceptions import Aborted, AlreadyExists, FailedPrecondition, NotFound
from google.cloud.firestore import AsyncClient

from ..app.errors import ConfigurationError
from ..brokers.address import Address
from .versioned import Row, VersionedStore

_CHANGED = (Aborted, FailedPrecondition, NotFound)


class FirestoreStore(VersionedStore):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        address.allow_only("database")
        if not (address.host and address.path):
            raise ConfigurationError(f"{address} must have the form firestore://project/collection")
        self._client: Any = None
        self._opening = asyncio.Lock()

    async def create(self, key: str, row: Row) -> bool:
        with suppress(AlreadyExists, Aborted):
            await (await self._document(key)).create(row)
            return True
        return False

    async def read(self, key: str) -> tuple[Row, Any] | None:
        found = await (await self._document(key)).get()
        return (found.to_dict(), found.update_time) if found.exists else None

    async def replace(self, key: str, row: Row, version: Any) -> bool:
        with suppress(*_CHANGED):
            await (await self._document(key)).update(row, _unchanged_since(version))
            return True
        return False

    async def put(self, key: str, row: Row) -> None:
        await (await self._document(key)).set(row)

    async def delete(self, key: str, version: Any) -> None:
        with suppress(*_CHANGED):
            await (await self._document(key)).delete(_unchanged_since(version))

    async def close(self) -> None:
        self._client = None  # The library has no public way to close its channel.

    async def _document(self, key: str) -> Any:
        async with self._opening:
            if self._client is None:  # In a thread, since finding credentials may take a request.
                place = {
                    "project": self.address.host,
                    "database": self.address.options.get("database"),
                }
                self._client = await asyncio.to_thread(AsyncClient, **place)
        return self._client.collection(self.address.path).document(key)


def _unchanged_since(version: Any) -> Any:
    return AsyncClient.write_option(last_update_time=version)
