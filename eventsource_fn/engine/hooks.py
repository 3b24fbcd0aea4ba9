"""The user's code around the engine's: middleware, and what hears of dead letters."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Sequence

from ..app.signatures import Function, name_of, routine_of
from ..app.text import describe, one_line
from .calls import Call, Run
from .threads import in_thread
from .values import DeadLetter

log = logging.getLogger("eventsource_fn")

_HOOK_SECONDS = 30.0


def wrapped_in(middleware: Function, run: Run) -> Run:
    """It may replace the handler's exception, but only the handler can make a success."""
    name = name_of(middleware)

    async def wrapped(call: Call, arguments: tuple[object, ...]) -> None:
        has_begun = has_succeeded = False
        failures: list[BaseException] = []

        async def call_next() -> None:
            nonlocal has_begun, has_succeeded
            if has_begun:
                raise RuntimeError(f"{name} called call_next twice: leave retries to the engine")
            has_begun = True
            try:
                await run(call, arguments)
            except BaseException as error:
                call.keep_variables()
                failures.append(error)
                raise
            has_succeeded = True

        try:
            await middleware(*arguments, call_next)
            if failures:
                raise failures.pop()
        finally:
            failures.clear()  # Its traceback has this frame, which would make a cycle.
        if not has_succeeded:
            raise RuntimeError(f"the middleware {name} returned without awaiting call_next()")

    return wrapped


async def announce(letter: DeadLetter, hooks: Sequence[Function]) -> None:
    for hook in hooks:
        try:
            async with asyncio.timeout(_HOOK_SECONDS):
                is_async = inspect.iscoroutinefunction(routine_of(hook))
                result = hook(letter) if is_async else await in_thread(hook, letter)
                if inspect.isawaitable(result):
                    await result
        except (Exception, SystemExit) as error:
            facts = name_of(hook), one_line(letter.event_id), describe(error)
            log.error("%s failed on the dead letter %s: %s", *facts, exc_info=error)
