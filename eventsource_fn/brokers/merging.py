"""Merge the small requests of concurrent callers, for services that take a list in a request."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Generic, TypeVar

from ..concurrency.coalescing import Coalescer

Entry = TypeVar("Entry")
Reply = TypeVar("Reply")


class Merger(Generic[Entry, Reply]):
    """`request` gives a reply for each entry. `is_refusal` tells whether an error of a whole
    request may be the fault of one entry, and means that none was taken.
    """

    def __init__(
        self,
        request: Callable[[list[Entry]], Awaitable[Sequence[Reply]]],
        is_refusal: Callable[[Exception], bool],
        most_entries: int,
        most_bytes: int,
    ) -> None:
        self._request, self._is_refusal = request, is_refusal
        self._most_entries, self._most_bytes = most_entries, most_bytes
        self._coalescer = Coalescer(self._send_all)
        self._loop = asyncio.get_running_loop()

    async def send(self, entries: Sequence[Entry], size: int) -> Sequence[Reply]:
        """They must fit one request."""
        is_full = len(entries) >= self._most_entries
        # An AWS client works from any thread's event loop, but a coalescer only from one.
        is_elsewhere = asyncio.get_running_loop() is not self._loop
        return await self._coalescer.submit((entries, size), alone=is_full or is_elsewhere)

    async def _send_all(
        self, parts: list[tuple[Sequence[Entry], int]]
    ) -> list[Sequence[Reply] | Exception]:
        results = await asyncio.gather(*map(self._send, self._requests(parts)))
        return [each for some in results for each in some]

    def _requests(
        self, parts: list[tuple[Sequence[Entry], int]]
    ) -> Iterator[list[Sequence[Entry]]]:
        request: list[Sequence[Entry]] = []
        count = total = 0
        for entries, size in parts:
            count, total = count + len(entries), total + size
            if request and (count > self._most_entries or total > self._most_bytes):
                yield request
                request, count, total = [], len(entries), size
            request.append(entries)
        yield request

    async def _send(self, parts: list[Sequence[Entry]]) -> list[Sequence[Reply] | Exception]:
        try:
            replies = iter(await self._request([entry for part in parts for entry in part]))
        except Exception as error:
            if len(parts) == 1 or not self._is_refusal(error):
                return [error] * len(parts)
            return [it[0] for it in await asyncio.gather(*(self._send([it]) for it in parts))]
        return [[next(replies) for _ in part] for part in parts]
