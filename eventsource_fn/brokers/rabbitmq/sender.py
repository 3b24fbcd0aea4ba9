"""Publish with confirms, and fail when a message reaches no queue."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

from aio_pika.exceptions import ChannelNotFoundEntity, PublishError

from ...app.errors import BrokerError
from ...codec.encoding import Message
from ...concurrency.tasks import errors_of
from ...delivery.letters import Cause
from ...delivery.values import Delivery
from ..port import DeadLetterWriter, Sender, Settings
from . import wire
from .link import Link
from .properties import fits, properties_for
from .queues import CLASSIC, Queues

_LARGE_BYTES = 2**17


class RabbitSender(Sender, DeadLetterWriter):
    system = "rabbitmq"

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.address = settings.address
        self.names = wire.Names(settings)
        self.destination = settings.sources[0] if settings.sources else self.names.exchange
        self.link = Link(settings.address)
        self.dlq = self.names.dlq
        self.queues = Queues(self.link, settings.address)
        self._has_dlq = False
        self._in_flight: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def connect(self) -> None:
        async with self.link.using("connect to"):
            pass

    async def send(self, messages: Sequence[Message]) -> None:
        parcels = [wire.parcel_of(message) for message in messages]
        if self.settings.sources:
            return await self.publish(parcels, queue=self.destination)
        return await self.publish(parcels)

    async def dead_letter(self, delivery: Delivery, cause: Cause) -> None:
        try:
            if not self._has_dlq:
                await self.declare_dlq()
            *larger, smallest = wire.dead_letter_copies(delivery, cause, self.names.group)
            async with self.link.using("connect to") as channel:
                copy = next((each for each in larger if fits(each, channel)), smallest)
            await self.publish([copy], queue=self.names.dlq)
        except BrokerError:
            self._has_dlq = False  # It may have been deleted.
            raise

    async def close(self) -> None:
        await self.link.close()

    async def publish(self, parcels: Sequence[wire.AmqpMessage], queue: str | None = None) -> None:
        """To one queue, or else to the exchange."""
        # The broker closes the channel of a message that is too large, and fails all others on it.
        is_large = any(len(parcel.body) > _LARGE_BYTES for parcel in parcels)
        using = self.link.aside if is_large else self.link.using
        async with using(f"publish to {queue or self.names.exchange} on") as channel:
            errors: list[BaseException] = []
            for run in _runs_of_distinct_ids(parcels):
                errors += await errors_of([self._publish(channel, it, queue) for it in run])
            if errors:
                if isinstance(errors[0], PublishError | ChannelNotFoundEntity):
                    raise BrokerError(
                        f"the queue {queue} does not exist on {self.address}"
                        if queue
                        else f"no queue is bound to the exchange {self.names.exchange} on "
                        f"{self.address}: start a worker once, so that it makes its group's queue"
                    )
                raise errors[0]

    async def declare_dlq(self) -> None:
        names = self.names
        if self.settings.dlq:
            await self.queues.count(names.dlq)
        else:
            await self.queues.declare_bound(
                names.dlq, CLASSIC, names.dlq_exchange, "direct", names.queue
            )
        self._has_dlq = True

    async def _publish(self, channel: Any, parcel: wire.AmqpMessage, queue: str | None) -> None:
        properties = properties_for(parcel)
        # aiormq matches a returned message to its publish by id alone: of two in flight with
        # one id, one would be reported as confirmed.
        lock = self._in_flight.setdefault(properties.message_id or "", asyncio.Lock())
        async with lock:
            await channel.basic_publish(
                parcel.body,
                exchange="" if queue else self.names.exchange,
                routing_key=queue or parcel.routing_key,
                properties=properties,
                mandatory=True,
                # It still waits for the confirm. Waiting for the socket too would lock the channel
                # meanwhile, so that publishes could not overlap.
                wait=False,
            )


def _runs_of_distinct_ids(
    parcels: Sequence[wire.AmqpMessage],
) -> Iterator[Iterable[wire.AmqpMessage]]:
    """Within a run no message waits for its id, so none is overtaken."""
    run: dict[str | None, wire.AmqpMessage] = {}
    for parcel in parcels:
        if parcel.properties.message_id in run:
            yield run.values()
            run = {}
        run[parcel.properties.message_id] = parcel
    yield run.values()
