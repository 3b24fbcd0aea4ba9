"""Enter an app's `lifespan` once per event loop, and keep it open for as long as it has users."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from .errors import ConfigurationError

# Called when the lifespan is about to exit while still in use. The task will raise the cause.
User = Callable[["asyncio.Task[None]"], Awaitable[None]]

# The loop refers to its tasks weakly, and a lifespan must exit even if its app is dropped.
_open_tasks: set[asyncio.Task[None]] = set()


class _Entry:
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.state: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.users: set[User] = set()


class Lifespan:
    def __init__(self, manager: Any, app: object) -> None:
        if inspect.isasyncgenfunction(manager) or inspect.iscoroutinefunction(manager):
            raise ConfigurationError("decorate the lifespan with @contextlib.asynccontextmanager")
        if not callable(manager) and not isinstance(manager, AbstractAsyncContextManager):
            raise ConfigurationError("lifespan must be an async context manager, or return one")
        self._manager = manager
        self._app = app
        self._entries: dict[asyncio.AbstractEventLoop, _Entry] = {}

    async def enter(self, user: User) -> Any:
        """The state that it yields."""
        loop = asyncio.get_running_loop()
        if (entry := self._entries.get(loop)) is None:
            self._entries[loop] = entry = _Entry()
            entry.task = loop.create_task(self._keep_open(entry))
            _open_tasks.add(entry.task)
            entry.task.add_done_callback(_open_tasks.discard)
        entry.users.add(user)
        return await asyncio.shield(entry.state)

    async def leave(self, user: User) -> None:
        """The last user to leave exits it."""
        entry = self._entries.get(asyncio.get_running_loop())
        if entry and user in entry.users:
            entry.users.remove(user)
            if not entry.users:
                entry.task.cancel()
                await asyncio.wait([entry.task])
                if not entry.task.cancelled():
                    entry.task.result()

    async def _keep_open(self, entry: _Entry) -> None:
        # A task of its own, so that entry and exit share one task, as task groups demand.
        try:
            async with self._make() as state:
                entry.state.set_result(state)
                try:
                    await asyncio.Future()
                except asyncio.CancelledError:
                    # By `leave`, by the end of the loop, or by a task group in the lifespan
                    # whose child has failed. That group raises the cause when it exits.
                    self._forget(entry)
                    stopped = asyncio.gather(*(user(entry.task) for user in entry.users))
                    while not stopped.done():
                        with suppress(asyncio.CancelledError):  # anyio cancels at every await.
                            await asyncio.wait([stopped])
        except Exception as error:
            if entry.state.done():
                raise
            entry.state.set_exception(error)
        finally:
            entry.state.cancel()
            self._forget(entry)

    def _forget(self, entry: _Entry) -> None:
        if self._entries.get(loop := entry.state.get_loop()) is entry:
            del self._entries[loop]

    def _make(self) -> AbstractAsyncContextManager[Any]:
        manager = self._manager
        if isinstance(manager, type) or not isinstance(manager, AbstractAsyncContextManager):
            parameters = inspect.signature(manager).parameters.values()
            takes_app = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
            manager = manager(self._app) if takes_app else manager()
        if not isinstance(manager, AbstractAsyncContextManager):
            raise ConfigurationError("lifespan must return an async context manager")
        return manager
