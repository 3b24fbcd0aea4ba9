"""Consume SQS queues, keeping messages invisible for as long as they are in hand."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterable, Sequence

from ...app.errors import ConfigurationError
from ...delivery.values import Delivery, Verdict
from ..leases import Leases
from ..port import Consumer, CountsCrashes, Settings, done_among
from . import wire
from .crashes import Crashes
from .sender import SqsSender

_COUNTS = ("", "NotVisible", "Delayed")


class SqsConsumer(SqsSender, Consumer, CountsCrashes):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if len({queue.endswith(".fifo") for queue in self.queues}) > 1:
            raise ConfigurationError("one worker cannot consume both FIFO and standard queues")
        self.source = wire.source_of(",".join(self.queues))
        self.dlq = None
        # Every message handed back costs it a receive, so few are taken ahead. But a FIFO group
        # comes up to ten at a time, and they all stay in hand while its first one waits.
        self.prefetch = settings.concurrency * (10 if self.source.ordered else 1) + 10
        self._dlqs: dict[str, str] = {}
        self._lease_seconds = math.ceil(settings.pending_idle_ms / 1000)
        self._leases = Leases()
        self._visibility_lock = asyncio.Lock()
        self._is_busy = True
        self._crashes = Crashes(self)
        self._set_apart: Delivery | None = None

    async def subscribe(self) -> None:
        for queue in self.queues:
            attributes = await self.attributes_of(queue)
            self._lease_seconds = min(
                self._lease_seconds, int(attributes["VisibilityTimeout"]) or self._lease_seconds
            )
            dlq = self.settings.dlq or attributes["RedrivePolicy"].get("deadLetterTargetArn")
            if not dlq:
                raise ConfigurationError(
                    f"{queue} has no redrive policy, so a message that keeps failing would be lost "
                    "when it expires: give the queue a DLQ, or pass --dlq"
                )
            await self.url_of(dlq)
            self._dlqs[queue] = dlq
        self.dlq = wire.name_of(self._dlqs[self.destination])
        self.extend_every = self._lease_seconds / 3

    async def fetch(self, limit: int) -> list[Delivery]:
        if not limit:
            return []
        # Waiting on an empty queue would hold up a busy one.
        wait = 0 if self._is_busy and len(self.queues) > 1 else 1
        receives = (self.receive(queue, limit, self._lease_seconds, wait) for queue in self.queues)
        results = await asyncio.gather(*receives, return_exceptions=True)
        deliveries = [
            wire.delivery_of(queue, message)
            for queue, messages in zip(self.queues, results, strict=True)
            if isinstance(messages, list)
            for message in messages
        ]
        # What one queue has handed over has cost a receive, so another's error must not drop it.
        if not deliveries and (errors := [it for it in results if isinstance(it, BaseException)]):
            raise errors[0]
        self._leases.add(deliveries)
        self._is_busy = bool(deliveries)
        await self._crashes.count([it for it in deliveries if it.attempt > 1], self._lease_seconds)
        return deliveries

    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        if done := done_among(verdicts):
            await asyncio.gather(*(self.delete(*each) for each in self._handles(done)))
            self._leases.remove(done)
            await self._crashes.unmark(done)
        for verdict in verdicts:
            if verdict.goes_back:
                await self._show_later(verdict.delivery, math.ceil(verdict.delay))

    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        self._set_apart = None
        if not is_alone:
            return await self._crashes.unmark([delivery])
        await self._crashes.mark(delivery)
        if not self._crashes.can_mark:
            # If it crashes now, it comes back after the others, and costs them no more receives.
            self._set_apart = delivery
            await self.extend()

    async def extend(self) -> None:
        requested_at = time.monotonic()
        await self._hide_all(self._lease_seconds)
        await self._crashes.unmark(())
        if self.source.ordered:
            self._leases.expire_at(requested_at + self._lease_seconds)
        if self._set_apart:
            receipt = self._set_apart.receipt
            await self.hide(receipt.queue, [receipt.handle], min(4 * self._lease_seconds, 43_000))

    async def is_drained(self) -> bool:
        for queue in self.queues:
            attributes = await self.attributes_of(queue)
            if any(int(attributes[f"ApproximateNumberOfMessages{kind}"]) for kind in _COUNTS):
                return False
        return True

    async def close(self) -> None:
        self._leases.close()
        try:
            await self._crashes.unmark([it for it in self._leases if not it.crashed_alone])
            await self._hide_all(0)
        finally:
            await super().close()

    def dlq_for(self, delivery: Delivery) -> str:
        return self._dlqs[delivery.receipt.queue]

    async def _show_later(self, delivery: Delivery, seconds: int) -> None:
        self._leases.remove([delivery])
        self._crashes.expect_back(delivery)
        async with self._visibility_lock:
            pass  # An extension that is under way would overwrite the backoff.
        await self.hide(delivery.receipt.queue, [delivery.receipt.handle], seconds)

    async def _hide_all(self, seconds: int) -> None:
        async with self._visibility_lock:
            await asyncio.gather(
                *(self.hide(*each, seconds) for each in self._handles(self._leases))
            )

    def _handles(self, deliveries: Iterable[Delivery]) -> list[tuple[str, list[str]]]:
        return [
            (queue, [each.receipt.handle for each in deliveries if each.receipt.queue == queue])
            for queue in self.queues
        ]
