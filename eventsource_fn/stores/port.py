"""What a store implements."""

from __future__ import annotations

from typing import Protocol

from ..engine.dedupe import DedupeStore


class Store(DedupeStore, Protocol):
    async def read_progress(self, key: str) -> str | None: ...

    async def write_progress(self, key: str, text: str | None, seconds: float) -> None:
        """It expires after `seconds`. None removes it."""

    async def close(self) -> None: ...
