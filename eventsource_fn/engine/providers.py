"""Run a handler's providers, then the handler, and then the providers' exits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from ..app.context import Context
from ..app.signatures import Function, Given, Need, Provider
from .execution import Execution, finish
from .provider_thread import ProviderThread

# These make a context manager of a generator that has been made already.
_manager: Callable[[Any], Any] = contextmanager(lambda generator: generator)
_async_manager: Callable[[Any], Any] = asynccontextmanager(lambda generator: generator)


class Providers:
    """For one call of a handler. All that is plain runs on one thread."""

    def __init__(self, execution: Execution, event: object, context: Context) -> None:
        self._execution = execution
        self._values: dict[Given | Function, Any] = {Given.EVENT: event, Given.CONTEXT: context}
        self._exits = AsyncExitStack()
        self._own_thread: ProviderThread | None = None

    async def run(self, needs: tuple[Need, ...]) -> None:
        execution, is_async = self._execution, self._execution.handler.is_async
        async with self._exits:
            try:
                handler = await self._bound(execution.handler.function, needs)
                result = handler() if is_async else await self._thread.run(handler)
                if is_async or inspect.isawaitable(result):
                    result = await result
                if result is not None:
                    await finish(result)
                # Otherwise the exits would commit what is about to be retried.
                execution.raise_if_too_late()
            except BaseException:
                execution.keep_variables()
                raise

    @property
    def _thread(self) -> ProviderThread:
        """Made when it is first needed, and so closed after every exit that runs on it."""
        if self._own_thread is None:
            self._own_thread = ProviderThread(self._execution)
            self._exits.callback(self._own_thread.close)
        return self._own_thread

    async def _bound(self, function: Function, needs: tuple[Need, ...]) -> Callable[[], Any]:
        by_position, by_keyword = [], {}
        for need in needs:
            source = need.source
            value = self._values[source] if isinstance(source, Given) else await self._value(source)
            if need.keyword is None:
                by_position.append(value)
            else:
                by_keyword[need.keyword] = value
        return partial(function, *by_position, **by_keyword)

    async def _value(self, source: Provider) -> Any:
        if source.function not in self._values:
            start = await self._bound(source.function, source.needs)
            if source.has_exit:
                value = await (self._enter if source.is_async else self._enter_on_thread)(start)
            else:
                value = await (start() if source.is_async else self._thread.run(start))
                if inspect.iscoroutine(value):  # as from `lambda: connect()`
                    value = await value
            self._values[source.function] = value
        return self._values[source.function]

    # Neither exit returns what the generator says: catching an exception must not make a success.

    async def _enter(self, start: Callable[[], Any]) -> Any:
        made = start()
        manager = _async_manager(made) if inspect.isasyncgen(made) else made
        value = await manager.__aenter__()

        @self._exits.push_async_exit
        async def leave(*raised: Any) -> None:
            await manager.__aexit__(*raised)

        return value

    async def _enter_on_thread(self, start: Callable[[], Any]) -> Any:
        entered, thread = ExitStack(), self._thread

        def enter() -> Any:
            made = start()
            return entered.enter_context(_manager(made) if inspect.isgenerator(made) else made)

        # First, since the thread goes on entering even if the call is cancelled meanwhile.
        @self._exits.push_async_exit
        async def leave(*raised: Any) -> None:
            await thread.run(partial(entered.__exit__, *raised))

        return await thread.run(enter)
