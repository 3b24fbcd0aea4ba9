"""What every function needs around the engine: its variables, its clients and its deadline."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from .. import brokers
from ..brokers.port import Sender
from ..core.app import App
from ..core.dedupe import DedupeStore
from ..core.engine import Engine
from ..core.errors import ConfigurationError
from ..core.feed import DeadLetter, Feed, Publish
from ..core.messages import Cause, Delivery, Outcome, Source, Verdict
from ..core.text import line
from ..core.threads import in_thread
from ..publisher import Publisher
from ..stores import open_store

log = logging.getLogger("eventsource_fn")

EMIT_TO = "EVENTSOURCE_FN_EMIT_TO"
DEAD_LETTERS = "EVENTSOURCE_FN_DEAD_LETTERS"
TIMEOUT = "EVENTSOURCE_FN_TIMEOUT"  # for the platforms that do not tell a function its own

_LONGEST_FLUSH = 2.0


class Host:
    """One per process. A wrong URL fails at import; no client is made until it is used."""

    def __init__(self, app: App, *, emit_to: str | None = None, timeout: float = math.inf) -> None:
        if not isinstance(app, App):
            raise TypeError(f"expected an App, not {type(app).__name__}")
        self.app = app
        self.timeout = _seconds(os.environ[TIMEOUT]) if os.environ.get(TIMEOUT) else timeout
        emit_to = emit_to or os.environ.get(EMIT_TO)
        self._publisher = Publisher(emit_to) if emit_to else None
        # What plays a platform locally replaces these four.
        self.report: Callable[[Verdict], object] | None = None
        self.publish: Publish | None = self._publisher.publish if self._publisher else None
        self.dead_letter: DeadLetter | None = None
        self.store: DedupeStore | None = None
        if url := os.environ.get(DEAD_LETTERS):
            self._dlq_settings = brokers.settings_for(url, group=app.name)
            brokers.check_sender(self._dlq_settings, for_dead_letters=True)
            self.dead_letter = self._write_dead_letter
        self._dlq: Sender | None = None
        self._engine: Engine | None = None

    async def start(self) -> Engine:
        if self._engine is None:
            self.store = self.store or open_store(self.app)
            engine = await self.app.start(store=self.store)
            self._engine = self._engine or engine  # Another invocation may have been first.
        return self._engine

    async def invoke(
        self, source: Source, deliveries: Sequence[Delivery], seconds_left: float | None = None
    ) -> list[Verdict]:
        """Each delivery's verdict, shortly before the platform's deadline at the latest."""
        seconds_left = self.timeout if seconds_left is None else seconds_left
        ends = time.monotonic() + seconds_left
        engine = self._engine or await self.start()
        feed = Feed(
            source,
            self.app.policy,
            report=self.report,
            publish=self.publish,
            dead_letter=self.dead_letter,
            deadline=ends - min(max(seconds_left / 10, 0.1), 1.0),
        )
        verdicts = await engine.run(feed, deliveries)
        if source.shared:
            _log_skipped(verdicts)
        if feed.telemetry:
            # The platform may freeze the process as soon as it has its answer.
            budget = min(max(ends - time.monotonic(), 0) / 2, _LONGEST_FLUSH)
            with suppress(TimeoutError):
                await asyncio.wait_for(in_thread(feed.telemetry.flush, budget), budget)
        return verdicts

    async def close(self) -> None:
        clients = self._publisher, self._dlq, self.store
        self._engine = self._dlq = self.store = None
        await self.app.close()
        for client in clients:
            if client:
                await client.close()

    async def _write_dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        self._dlq = self._dlq or brokers.make_sender(self._dlq_settings)
        await self._dlq.dead_letter(delivery, cause)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ConfigurationError(f"{TIMEOUT} must be a number of seconds, not {line(text)}")


def _log_skipped(verdicts: list[Verdict]) -> None:
    skipped = Counter(each.event_type for each in verdicts if each.outcome is Outcome.SKIPPED)
    if skipped:
        log.info("skipped: %s", line(", ".join(f"{n} {name}" for name, n in skipped.items()), 1000))
