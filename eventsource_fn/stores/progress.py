"""Keep the progress of messages whose source cannot. Without it, all their handlers run again."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Sequence

from ..app.manifest import Manifest
from ..app.text import describe
from ..delivery.progress import Progress, progress_in
from ..delivery.values import Delivery
from ..engine.binding import Binding
from .port import Store

log = logging.getLogger("eventsource_fn")

_READ_SECONDS = 3.0  # Handlers wait meanwhile.


class StoredProgress:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._seconds = store, manifest.dedupe_ttl
        self._has_siblings = manifest.has_siblings
        self._is_failing = False

    async def recall(self, binding: Binding, deliveries: Sequence[Delivery]) -> None:
        """For those that may be redeliveries of a message that was left partly done."""
        rules, source = binding.rules, binding.rules.source
        # In a function, a message that is done can come again with the rest of its batch.
        is_batched = not rules.is_worker and (source.ordered or len(deliveries) > 1)
        if redelivered := [
            each
            for each in deliveries
            if (each.attempt > 1 and not source.keeps_progress)
            or (each.may_be_redelivered and (self._has_siblings or is_batched))
        ]:
            reads = asyncio.gather(*(self._read(binding, each) for each in redelivered))
            await self._try(asyncio.wait_for(reads, min(_READ_SECONDS, binding.seconds_left / 4)))

    async def keep(self, binding: Binding, delivery: Delivery, progress: Progress | None) -> None:
        """None removes the record that it has, if any."""
        if progress or delivery.is_in_store:
            delivery.is_in_store = progress is not None
            key, text = _key_of(binding, delivery), progress.text() if progress else None
            await self._try(self._store.write_progress(key, text, self._seconds))

    async def _read(self, binding: Binding, delivery: Delivery) -> None:
        if text := await self._store.read_progress(_key_of(binding, delivery)):
            delivery.progress, delivery.is_in_store = progress_in(text), True

    async def _try(self, request: Awaitable[object]) -> None:
        try:
            await request
            self._is_failing = False
        except Exception as error:
            level, self._is_failing = logging.DEBUG if self._is_failing else logging.WARNING, True
            text = "the store keeps no progress, so a redelivery runs all its handlers: %s"
            log.log(level, text, describe(error))


def _key_of(binding: Binding, delivery: Delivery) -> str:
    source = delivery.source or binding.rules.source.name
    return delivery.digest("progress", binding.group, source, delivery.unique_id)
