"""Where `dedupe` keeps its claims and records."""

from __future__ import annotations

import asyncio
import os

from ..app.errors import ConfigurationError
from ..app.manifest import Manifest
from ..app.variables import DEDUPE_STORE
from ..brokers import import_with_extra
from ..brokers.address import Address
from ..engine.dedupe import STORE_TIMEOUT, DedupeStore, Status

SCHEMES = {
    **dict.fromkeys(
        ("redis", "rediss", "redis+sentinel", "rediss+sentinel"), ("redis", "RedisStore", "redis")
    ),
    "dynamodb": ("dynamodb", "DynamoDBStore", "aws"),
    "firestore": ("firestore", "FirestoreStore", "gcp"),
    "azuretable": ("azure_table", "AzureTableStore", "azure"),
}
_FORMS = (
    "redis://host, dynamodb://table, firestore://project/collection or azuretable://account/table"
)


def open_store(app: Manifest, url: str | None = None) -> DedupeStore | None:
    """None if the app needs no store. Raises if it needs one and has none."""
    if not app.dedupe_handlers:
        return None
    url = url or os.environ.get(DEDUPE_STORE)
    if not url:
        raise ConfigurationError(
            f"dedupe on {', '.join(app.dedupe_handlers)} needs a store: "
            f"set {DEDUPE_STORE} to {_FORMS}"
        )
    address = Address(url)
    if address.scheme not in SCHEMES:
        raise ConfigurationError(f"{DEDUPE_STORE} must be {_FORMS}, not {address}")
    module, name, extra = SCHEMES[address.scheme]
    store: DedupeStore = getattr(import_with_extra(f"{__name__}.{module}", extra), name)(address)
    return (
        store if extra == "redis" else _WithTimeouts(store)
    )  # Redis times each shared round trip.


class _WithTimeouts:
    def __init__(self, store: DedupeStore) -> None:
        self._store = store

    async def claim(self, key: str, token: str, seconds: float) -> Status | str:
        async with asyncio.timeout(STORE_TIMEOUT):
            return await self._store.claim(key, token, seconds)

    async def record(self, key: str, seconds: float, fingerprint: str = "") -> None:
        async with asyncio.timeout(STORE_TIMEOUT):
            await self._store.record(key, seconds, fingerprint)

    async def release(self, key: str, token: str) -> None:
        async with asyncio.timeout(STORE_TIMEOUT):
            await self._store.release(key, token)

    async def close(self) -> None:
        await self._store.close()
