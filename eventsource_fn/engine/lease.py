"""One thread for all the plain functions of a handler call, as a database connection needs."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, Token, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from .calls import Call
from .threads import ThreadCall

_Tokens = dict[ContextVar[Any], Token[Any]]
_Outcome = tuple[Any, BaseException | None, Context]

_UNSET = object()


class Lease:
    """The task and the thread see each other's changes to context variables."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: ThreadCall | None = None
        self._is_abandoned = False
        self._tokens_here: _Tokens = {}
        self._tokens_there: _Tokens = {}

    def close(self) -> None:
        self._orders.put(None)

    async def run(self, function: Callable[[], Any]) -> Any:
        """A thread cannot be stopped, and what it is using must not be closed under it. So the
        first cancellation is raised only once the function has returned.
        """
        done: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._thread = self._thread or ThreadCall(_serve, (self._orders,))
        self._orders.put(partial(self._run_there, function, copy_context(), done))
        if self._is_abandoned:
            raise asyncio.CancelledError
        self._call.thread = self._thread
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError:
            self._is_abandoned = True
            await asyncio.wait([done])
            self._is_abandoned, self._call.thread = False, None
            raise
        self._call.thread = None
        result, error, variables = done.result()
        _mirror(variables, self._tokens_here)
        if error is not None:
            raise error
        return result

    def _run_there(
        self, function: Callable[[], Any], variables: Context, done: asyncio.Future[_Outcome]
    ) -> None:
        _mirror(variables, self._tokens_there)
        try:
            outcome: _Outcome = function(), None, copy_context()
        except BaseException as error:
            outcome = None, error, copy_context()
        with suppress(RuntimeError):  # The loop has closed; nobody is waiting.
            done.get_loop().call_soon_threadsafe(done.set_result, outcome)


def _serve(orders: SimpleQueue[Callable[[], None] | None]) -> None:
    while order := orders.get():
        order()


def _mirror(source: Context, tokens: _Tokens) -> None:
    """Into the current context. A variable can be unset again only with its first token."""
    for variable, value in source.items():
        if variable.get(_UNSET) is not value:
            tokens.setdefault(variable, variable.set(value))
    for variable in [each for each in tokens if each not in source]:
        variable.reset(tokens.pop(variable))
