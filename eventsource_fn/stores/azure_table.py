"""Dedupe records as entities of an Azure table, each in the partition of its key."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from azure.core import MatchConditions
from azure.core.exceptions import ResourceExistsError, ResourceModifiedError, ResourceNotFoundError
from azure.data.tables.aio import TableClient

from ..brokers.address import Address
from ..brokers.azure.accounts import Account
from .versioned import Row, VersionedStore

_ROW_KEY = "dedupe"
_UNCHANGED = {"match_condition": MatchConditions.IfNotModified}


class AzureTableStore(VersionedStore):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        address.allow_only()
        self._account = Account(address, "table")
        self._client: Any = None

    async def create(self, key: str, row: Row) -> bool:
        with suppress(ResourceExistsError):
            await self._write(self._table.create_entity, key, row)
            return True
        return False

    async def read(self, key: str) -> tuple[Row, Any] | None:
        with suppress(ResourceNotFoundError):
            entity = await self._table.get_entity(key, _ROW_KEY)
            return entity, entity.metadata["etag"]
        return None

    async def replace(self, key: str, row: Row, version: Any) -> bool:
        with suppress(ResourceModifiedError, ResourceNotFoundError):
            await self._table.update_entity(_entity(key, row), etag=version, **_UNCHANGED)
            return True
        return False

    async def put(self, key: str, row: Row) -> None:
        await self._write(self._table.upsert_entity, key, row)

    async def delete(self, key: str, version: Any) -> None:
        with suppress(ResourceModifiedError):
            await self._table.delete_entity(key, _ROW_KEY, etag=version, **_UNCHANGED)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()
        await self._account.close()

    async def _write(self, method: Callable[[Row], Awaitable[object]], key: str, row: Row) -> None:
        """A missing table is made."""
        try:
            await method(_entity(key, row))
        except ResourceNotFoundError:
            with suppress(ResourceExistsError):
                await self._table.create_table()
            await method(_entity(key, row))

    @property
    def _table(self) -> Any:
        if self._client is None:
            self._client = self._account.client(TableClient, self.address.path, retry_total=2)
        return self._client


def _entity(key: str, row: Row) -> Row:
    return {"PartitionKey": key, "RowKey": _ROW_KEY, **row}
