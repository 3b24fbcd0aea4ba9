"""Run blocking functions on threads that never queue and never hold up the process's exit.

The standard pool does both: it has a fixed size, and it is joined at exit.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar, cast

T = TypeVar("T")

Result = tuple[Any, BaseException | None]


class Call:
    """A function call on a thread. Unlike its `future`, it cannot be cancelled."""

    __slots__ = ("_args", "_context", "_result", "function", "future", "on_return", "returned")

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function = function
        self._args = args
        self._context = contextvars.copy_context()
        self._result: Result = (None, None)
        self.future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self.on_return: list[Callable[[], object]] = []
        self.returned = False
        _pool.start(self)

    def _run(self) -> None:
        try:
            self._result = self._context.run(self.function, *self._args), None
        except BaseException as error:
            self._result = None, error

    def _finish(self) -> None:
        self.returned = True
        if not self.future.done():
            self.future.set_result(self._result)
        for callback in self.on_return:
            callback()


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    result, error = await Call(function, args).future
    if error is not None:
        raise error
    return cast(T, result)


class _Pool:
    def __init__(self) -> None:
        self._calls: SimpleQueue[Call] = SimpleQueue()
        self._idle: deque[None] = deque()  # one token per idle thread; pop and append are atomic
        self._lock = threading.Lock()
        self._returned: dict[asyncio.AbstractEventLoop, list[Call]] = {}

    def start(self, call: Call) -> None:
        try:
            self._idle.pop()
        except IndexError:
            threading.Thread(target=self._serve, name="eventsource-fn", daemon=True).start()
        self._calls.put(call)

    def _serve(self) -> None:
        while True:
            self._run(self._calls.get())

    def _run(self, call: Call) -> None:
        call._run()
        self._idle.append(None)
        loop = call.future.get_loop()
        with self._lock:
            returned = self._returned.setdefault(loop, [])
            returned.append(call)
            is_first = len(returned) == 1
        # Waking the loop is a system call, so calls that return together share one.
        if is_first:
            with suppress(RuntimeError):  # The loop has closed; nobody is waiting.
                loop.call_soon_threadsafe(self._deliver, loop)

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            returned = self._returned.pop(loop)
        for call in returned:
            call._finish()


_pool = _Pool()


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
