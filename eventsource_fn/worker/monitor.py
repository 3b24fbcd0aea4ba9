"""Say which handler is blocking the event loop. Only another thread can see that as it happens."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable

log = logging.getLogger("eventsource_fn")

_BEAT = 0.1
_BLOCKED = 0.3
_QUIET_SECONDS = 60.0


async def watch_the_loop(handler_of: Callable[[asyncio.Task[object]], str | None]) -> None:
    """Runs until cancelled. `handler_of` names the handler that a task is running."""
    loop, stopped = asyncio.get_running_loop(), threading.Event()
    last_beat = time.monotonic()

    def watch() -> None:
        logged_at: dict[str, float] = {}
        suspect = None
        while not stopped.wait(_BEAT):
            now, task = time.monotonic(), asyncio.current_task(loop)
            # Twice in a row, so that a task which has only just begun is not blamed.
            is_stuck, suspect = task is suspect and now - last_beat > _BLOCKED, task
            name = handler_of(task) if task and is_stuck else None
            if name and now - logged_at.get(name, -math.inf) > _QUIET_SECONDS:
                logged_at[name] = now
                log.warning(
                    "%s is blocking the event loop, which holds up all other events and the "
                    "broker's heartbeats: make it a plain function, or await its slow calls",
                    name,
                )

    threading.Thread(target=watch, name="eventsource-fn-monitor", daemon=True).start()
    try:
        while True:
            await asyncio.sleep(_BEAT)
            last_beat = time.monotonic()
    finally:
        stopped.set()
