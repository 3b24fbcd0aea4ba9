"""Send to a service that takes only one key's messages in a request."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

_MOST_AT_ONCE = 32


async def send_by_key(
    items: Iterable[T],
    key_of: Callable[[T], object],
    send: Callable[[list[T]], Awaitable[None]],
) -> None:
    """Several keys at once, each with its items in order. A failure stops the keys not begun."""
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key_of(item), []).append(item)
    waiting = iter(groups.values())
    errors: list[Exception] = []

    async def work() -> None:
        while not errors and (group := next(waiting, None)):
            try:
                await send(group)
            except Exception as error:
                errors.append(error)

    await asyncio.gather(*(work() for _ in range(min(len(groups), _MOST_AT_ONCE))))
    if errors:
        raise errors[0]
