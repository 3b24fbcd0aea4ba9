"""A group's counts, as far as AMQP tells them: it knows only what is ready in each queue."""

from __future__ import annotations

from ..port import Inspector, Status
from . import index
from .sender import RabbitSender


class RabbitStatus(RabbitSender, Inspector):
    sees_in_hand = False

    async def backlog(self) -> int:
        return await self._ready() + (await self._waiting() or 0)

    async def status(self) -> Status:
        ready, look_up = await self._ready(), self.queues.look_up
        sources = [await look_up(it) for it in self.names.sources]
        dlq = await look_up(self.names.dlq)
        return Status(
            backlog=ready,
            waiting_retries=await self._waiting(),
            dead_letters=0 if dlq is None else dlq.message_count,
            workers=max((each.consumer_count for each in sources if each is not None), default=0),
        )

    async def _ready(self) -> int:
        return sum([await self.queues.count(queue) for queue in self.names.sources])

    async def _waiting(self) -> int | None:
        delayed = [await self.queues.look_up(queue) for queue in await index.announced(self)]
        return sum(each.message_count for each in delayed if each is not None) if delayed else None
