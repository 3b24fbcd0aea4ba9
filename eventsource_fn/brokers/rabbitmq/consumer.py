"""Consume a group's queue; failed messages wait in the broker, in delay queues."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...app.errors import BrokerError
from ...engine.values import Delivery
from ..port import Consumer, Redelivers, Settings
from . import wire
from .link import Link, parcel_from
from .sender import RabbitSender

_POLL_SECONDS = 0.2
# A retry on its way from a delay queue to the work queue is counted in neither.
_EMPTY_LOOKS = 3


class RabbitConsumer(RabbitSender, Consumer, Redelivers):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.source, self.dlq = self.names.source, self.names.dlq
        self.capacity = min(settings.prefetch, 65535)
        # A connection of its own, since a broker that is short of memory blocks any that publishes.
        self._inbound = Link(settings.address)
        self._channel: Any = None
        self._arrived: deque[Delivery] = deque()
        self._has_arrivals = asyncio.Event()
        self._unacked: dict[int, Delivery] = {}  # by tag, ascending
        self._ack_lock = asyncio.Lock()
        self._delay_queues: set[str] = set()
        self._empty_looks = 0

    async def subscribe(self) -> None:
        self._channel = None
        await self._inbound.close()
        self._revoke_all()
        await self._declare()
        async with self._inbound.using(f"consume {self.source.name} on") as channel:
            await channel.basic_qos(prefetch_count=self.capacity)
            for queue in self.names.sources:
                await channel.basic_consume(queue, functools.partial(self._receive, queue))
        self._channel = channel

    async def fetch(self, limit: int) -> list[Delivery]:
        channel = self._channel
        if channel is None:
            await self.subscribe()
        elif channel.is_closed or len(channel.consumers) < len(self.names.sources):
            self._channel = None
            if channel.is_closed:
                self._revoke_all()
                raise BrokerError(f"lost the connection to {self.address}")
            raise BrokerError(f"{self.source.name} was deleted on {self.address}")
        if limit and not self._arrived:
            self._has_arrivals.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._has_arrivals.wait()
        return [self._arrived.popleft() for _ in range(min(limit, len(self._arrived)))]

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        # One batch at a time: a tag that another's `multiple` has covered would close the channel.
        async with self._ack_lock:
            # A tag means nothing on a later channel, where the broker redelivers the message.
            parcels = [each.receipt[1] for each in deliveries if not each.revoked]
            tags = [parcel.tag for parcel in parcels if self._unacked.pop(parcel.tag, None)]
            if not tags or (channel := parcels[0].channel).is_closed:
                return
            oldest_open = next(iter(self._unacked), max(tags) + 1)
            with self.address.failing_to("acknowledge on"):
                if covered := [tag for tag in tags if tag < oldest_open]:
                    await channel.basic_ack(max(covered), multiple=True, wait=False)
                for tag in tags:
                    if tag > oldest_open:
                        await channel.basic_ack(tag, wait=False)

    async def retry(self, delivery: Delivery, delay: float) -> None:
        queue = await self._declare_retry_queue(delivery.receipt[0], delay)
        try:
            await self.publish([wire.retry_copy(delivery)], queue=queue)
        except BrokerError:
            self._delay_queues.discard(queue)  # It may have been deleted.
            raise
        await self.ack([delivery])

    async def is_drained(self) -> bool:
        for queue in [*self._delay_queues, *self.names.sources]:
            if await self.probe(queue):
                self._empty_looks = 0
                return False
        self._empty_looks += 1
        return self._empty_looks >= _EMPTY_LOOKS

    async def close(self) -> None:
        await self._inbound.close()
        await super().close()

    async def _receive(self, queue: str, message: Any) -> None:
        parcel = parcel_from(message)
        self._unacked[parcel.tag] = delivery = wire.delivery_of(queue, parcel)
        self._arrived.append(delivery)
        self._has_arrivals.set()
        self._empty_looks = 0

    def _revoke_all(self) -> None:
        for delivery in self._unacked.values():
            delivery.revoked = True
        self._unacked.clear()
        self._arrived.clear()
        self._empty_looks = 0

    async def _declare(self) -> None:
        names = self.names
        await self.declare_dlq()
        if self.settings.sources:
            for queue in names.sources:
                await self.count(queue)
        else:
            async with self.link.using(f"declare {names.exchange} on") as channel:
                await channel.exchange_declare(names.exchange, exchange_type="topic", durable=True)
            # eventsource-py declares the queue with exactly these, and fails if they differ.
            arguments = {
                "x-dead-letter-exchange": names.dlq_exchange,
                "x-dead-letter-routing-key": names.queue,
            }
            await self.declare_queue(names.queue, arguments, (names.exchange, "#"))
        for queue in names.sources:
            for delay in self.settings.retry_delays:
                await self._declare_retry_queue(queue, delay)

    async def _declare_retry_queue(self, queue: str, delay: float) -> str:
        """Where a retry waits: in a delay queue, or with no delay in `queue` itself."""
        if not (milliseconds := round(delay * 1000)):
            return queue
        name = wire.delay_queue(queue, delay)
        if name not in self._delay_queues:
            # Only such a queue keeps an expired message until the work queue has confirmed it.
            arguments = {
                "x-queue-type": "quorum",
                "x-dead-letter-strategy": "at-least-once",
                "x-overflow": "reject-publish",
                "x-message-ttl": milliseconds,
                "x-dead-letter-exchange": "",
                "x-dead-letter-routing-key": queue,
            }
            await self.declare_queue(name, arguments)
            self._delay_queues.add(name)
        return name
