"""Enter an app's `lifespan` once, and keep it open for as long as the event loop runs."""

from __future__ import annotations

import asyncio
import inspect
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from .errors import ConfigurationError


class Lifespan:
    def __init__(self, manager: Any, app: object) -> None:
        if inspect.isasyncgenfunction(manager) or inspect.iscoroutinefunction(manager):
            raise ConfigurationError("decorate the lifespan with @contextlib.asynccontextmanager")
        if not callable(manager) and not isinstance(manager, AbstractAsyncContextManager):
            raise ConfigurationError("lifespan must be an async context manager, or return one")
        self._manager = manager
        self._app = app
        self._open: dict[object, tuple[asyncio.Task[None], asyncio.Future[Any]]] = {}

    async def state(self) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            entered = loop.create_future()
            self._open[loop] = loop.create_task(self._hold(entered)), entered
        return await asyncio.shield(self._open[loop][1])

    async def close(self) -> None:
        if held := self._open.get(asyncio.get_running_loop()):
            held[0].cancel()
            await asyncio.wait([held[0]])
            if not held[0].cancelled():
                held[0].result()

    async def _hold(self, entered: asyncio.Future[Any]) -> None:
        # A task of its own, so that entry and exit share one task, as task groups demand,
        # and so that `asyncio.run` exits the lifespan cleanly when it cancels what is left.
        try:
            async with self._make() as state:
                entered.set_result(state)
                with suppress(asyncio.CancelledError):
                    await asyncio.Future()
        except Exception as error:
            if entered.done():
                raise
            entered.set_exception(error)
        finally:
            entered.cancel()
            del self._open[entered.get_loop()]

    def _make(self) -> AbstractAsyncContextManager[Any]:
        manager = self._manager
        if isinstance(manager, type) or not isinstance(manager, AbstractAsyncContextManager):
            parameters = inspect.signature(manager).parameters.values()
            takes_app = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
            manager = manager(self._app) if takes_app else manager()
        if not isinstance(manager, AbstractAsyncContextManager):
            raise ConfigurationError("lifespan must return an async context manager")
        return manager
