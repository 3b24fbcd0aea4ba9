"""Notice a blocked event loop, and say whose doing it is. Only another thread can see that."""

from __future__ import annotations

import asyncio
import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable

from ...concurrency.frames import is_in_the_debugger

log = logging.getLogger("eventsource_fn")

_BEAT = 0.1
_BLOCKED = 0.3
_QUIET_SECONDS = 60.0


class LoopMonitor:
    _last_beat = math.inf

    @property
    def blocked_for(self) -> float:
        return max(time.monotonic() - self._last_beat, 0)

    async def run(self, handler_of: Callable[[asyncio.Task[object]], str | None]) -> None:
        """Until cancelled. `handler_of` names the handler that a task is running."""
        stopped = threading.Event()
        facts = asyncio.get_running_loop(), threading.get_ident(), handler_of, stopped
        threading.Thread(target=self._watch, args=facts, name="eventsource-fn", daemon=True).start()
        try:
            while True:
                self._last_beat = time.monotonic()
                await asyncio.sleep(_BEAT)
        finally:
            self._last_beat = math.inf
            stopped.set()

    def _watch(
        self,
        loop: asyncio.AbstractEventLoop,
        thread: int,
        handler_of: Callable[[asyncio.Task[object]], str | None],
        stopped: threading.Event,
    ) -> None:
        logged_at: dict[str, float] = {}
        suspect = None
        while not stopped.wait(_BEAT):
            now, task = time.monotonic(), asyncio.current_task(loop)
            # Twice in a row, so that a task which has only just begun is not blamed.
            is_stuck, suspect = task is suspect and self.blocked_for > _BLOCKED, task
            name = handler_of(task) if task and is_stuck else None
            if name and now - logged_at.get(name, -math.inf) > _QUIET_SECONDS:
                stack = traceback.walk_stack(sys._current_frames().get(thread))
                if not is_in_the_debugger(frame for frame, _ in stack):
                    logged_at[name] = now
                    log.warning(
                        "%s is blocking the event loop, which holds up all other events and the "
                        "broker's heartbeats: make it a plain function, or await its slow calls",
                        name,
                    )
