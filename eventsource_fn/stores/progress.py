"""Keep the progress of messages whose source cannot. Without it, all their handlers run again."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence

from ..app.manifest import Manifest
from ..app.text import describe
from ..delivery.progress import Progress, progress_in
from ..delivery.values import Delivery
from ..engine.binding import Binding
from .port import Store

log = logging.getLogger("eventsource_fn")

_READ_SECONDS = 3.0  # Handlers wait meanwhile.
_PAUSE_SECONDS = 10.0  # after a read has timed out, so that they do not wait at every fetch


class StoredProgress:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._seconds = store, manifest.dedupe_ttl
        self._has_siblings = manifest.has_siblings
        self._failing: set[str] = set()  # "read", "write", or both
        self._reads_from = 0.0  # on time.monotonic()

    async def recall(self, binding: Binding, deliveries: Sequence[Delivery]) -> None:
        """For those that may be redeliveries of a message that was left partly done."""
        rules, source = binding.rules, binding.rules.source
        # A function repeats a message that is done with the rest of its batch. A worker acks one
        # only after the earlier ones of its key, and may lack a handler that its progress names.
        may_have_progress = (
            rules.is_worker or self._has_siblings or source.ordered or len(deliveries) > 1
        )
        redelivered = [
            each
            for each in deliveries
            if (each.attempt > 1 and not source.keeps_progress)
            or (each.may_be_redelivered and may_have_progress)
        ]
        if redelivered and time.monotonic() >= self._reads_from:
            reads = asyncio.gather(*(self._read(binding, each) for each in redelivered))
            seconds = min(_READ_SECONDS, binding.seconds_left / 4)
            error = await self._try("read", asyncio.wait_for(reads, seconds))
            if isinstance(error, TimeoutError) and rules.is_worker:
                self._reads_from = time.monotonic() + _PAUSE_SECONDS

    async def keep(self, binding: Binding, delivery: Delivery, progress: Progress | None) -> None:
        """None removes the record that it has, if any."""
        if progress or delivery.is_in_store:
            delivery.is_in_store = progress is not None
            key, text = _key_of(binding, delivery), progress.text() if progress else None
            await self._try("write", self._store.write_progress(key, text, self._seconds))

    async def _read(self, binding: Binding, delivery: Delivery) -> None:
        if text := await self._store.read_progress(_key_of(binding, delivery)):
            delivery.progress, delivery.is_in_store = progress_in(text), True

    async def _try(self, kind: str, request: Awaitable[object]) -> Exception | None:
        try:
            await request
        except Exception as error:
            text = "the store keeps no progress, so a redelivery runs all its handlers: %s"
            log.log(logging.DEBUG if self._failing else logging.WARNING, text, describe(error))
            self._failing.add(kind)
            return error
        self._failing.discard(kind)
        return None


def _key_of(binding: Binding, delivery: Delivery) -> str:
    source = delivery.source or binding.rules.source.name
    return delivery.digest("progress", binding.group, source, delivery.unique_id)
