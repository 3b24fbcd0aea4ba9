"""Run a worker on an emulated broker, skipping the waits between attempts."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator

from ... import brokers
from ...app.application import App
from ...brokers.emulation import Emulation
from ...codec.encoding import Message
from ...concurrency.clock import FastForward
from ...delivery.values import Publish, publish_nowhere
from ...stores import stand_in_for_store
from ...stores.port import Store
from .cron import WallClock
from .options import Options
from .runner import Observer, Runner


class EmulatedRunner(Runner):
    def __init__(
        self,
        app: App,
        options: Options,
        observer: Observer | None = None,
        *,
        emulation: Emulation | None = None,
        wall_clock: WallClock | None = None,
    ) -> None:
        self.emulation = emulation or brokers.make_emulation(
            options.broker, options.settings(options.applied_to(app)), FastForward()
        )
        self.emulation.when_empty = self._skip_or_wait
        consumer, clock = self.emulation, self.emulation.clock
        super().__init__(
            app, options, observer, consumer=consumer, clock=clock, wall_clock=wall_clock
        )

    def _open_store(self) -> Store | None:
        return stand_in_for_store(self.manifest)

    async def _send(self, chunks: Iterator[list[Message]]) -> None:
        self.emulation.unsent = chunks

    async def _send_later(self, messages: list[Message]) -> None:
        while self.emulation.is_full:
            await asyncio.sleep(0.02)
        await self.emulation.send(messages)

    def _emit_target_beside_sources(self) -> Publish:
        return publish_nowhere

    async def _skip_or_wait(self) -> None:
        if self.options.drain and self._has_nothing_in_hand and await self.emulation.is_drained():
            return
        is_busy = self._pump.acknowledger.is_busy or not self._service.engine.is_idle
        if is_busy or not self.emulation.clock.skip():
            await self._pump.changed(0.05)
