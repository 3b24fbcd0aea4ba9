"""A group's counts, as far as AMQP tells them: it knows only what is ready in each queue."""

from __future__ import annotations

from ..port import Inspector, Status
from . import index
from .sender import RabbitSender


class RabbitStatus(RabbitSender, Inspector):
    async def backlog(self) -> int:
        return sum([await self.queues.count(queue) for queue in self.names.sources])

    async def status(self) -> Status:
        backlog, look_up = await self.backlog(), self.queues.look_up
        delayed = [await look_up(queue) for queue in await index.announced(self)]
        sources = [await look_up(it) for it in self.names.sources]
        dlq = await look_up(self.names.dlq)
        waiting = sum(each.message_count for each in delayed if each is not None)
        return Status(
            backlog=backlog,
            waiting_retries=waiting if delayed else None,
            dead_letters=0 if dlq is None else dlq.message_count,
            workers=max((each.consumer_count for each in sources if each is not None), default=0),
        )
