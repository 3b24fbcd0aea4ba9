"""Let the writes of concurrent events share a round trip, each with its own result."""

from __future__ import annotations

import asyncio
import contextvars
import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# With only one, a write that hangs would hold up every other caller until it times out.
AT_ONCE = 2


class Coalescer(Generic[Item, Result]):
    """There is no timer: a write starts in the next round of the event loop, and whatever arrives
    while `AT_ONCE` writes are on their way makes up the next one.

    `write` returns a result or an exception for each item. If it raises, every item has failed.
    """

    def __init__(
        self,
        write: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]],
    ) -> None:
        self._write = write
        self._waiting: dict[asyncio.Future[Result], Item] = {}
        self._writes: dict[asyncio.Task[None], dict[asyncio.Future[Result], Item]] = {}
        self._is_starting = False

    async def submit(self, item: Item, *, alone: bool = False) -> Result:
        """If the caller is cancelled before the write has started, its item is left out."""
        if alone:
            (result,) = await self._write([item])
            if isinstance(result, Exception):
                raise result
            return result
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[future] = item
        self._start()
        try:
            return await future
        except asyncio.CancelledError:
            self._waiting.pop(future, None)
            for task, items in self._writes.items():
                # A write that nobody waits for may hang, and would hold up all later ones.
                if future in items and all(each.done() for each in items):
                    task.cancel()
            raise

    def _start(self) -> None:
        if self._waiting and not self._is_starting and len(self._writes) < AT_ONCE:
            self._is_starting = True
            # In an empty context, since the write belongs to no one caller's logs or trace.
            asyncio.get_running_loop().call_soon(self._take, context=contextvars.Context())

    def _take(self) -> None:
        items = {future: item for future, item in self._waiting.items() if not future.done()}
        self._waiting, self._is_starting = {}, False
        if items:
            task = asyncio.create_task(self._answer(items))
            self._writes[task] = items
            task.add_done_callback(self._ended)

    async def _answer(self, items: dict[asyncio.Future[Result], Item]) -> None:
        results: Sequence[Result | Exception]
        try:
            results = await self._write(list(items.values()))
        except Exception as error:
            results = [error] * len(items)
        for future, result in zip(items, results, strict=True):
            if future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(_own_copy(result))
            else:
                future.set_result(result)

    def _ended(self, task: asyncio.Task[None]) -> None:
        for future in self._writes.pop(task):
            future.cancel()  # It has its answer already, unless the write itself was cancelled.
        self._start()


def _own_copy(error: Exception) -> Exception:
    """Raising one exception in several tasks mixes their tracebacks."""
    try:
        return copy.copy(error)
    except Exception:  # Some libraries' exceptions cannot be made again from their `args`.
        return error
