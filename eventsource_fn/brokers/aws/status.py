"""A queue's counts, which SQS gives as approximate."""

from __future__ import annotations

from typing import Any

from ..port import Inspector, Status
from .sender import SqsSender

_COUNT = "ApproximateNumberOfMessages"


class SqsStatus(SqsSender, Inspector):
    async def backlog(self) -> int:
        queues = [await self.attributes_of(queue) for queue in self.queues]
        return _unread(queues) + _in_hand(queues)

    async def status(self) -> Status:
        queues = [await self.attributes_of(queue) for queue in self.queues]
        names = {
            self.settings.dlq or it["RedrivePolicy"].get("deadLetterTargetArn") for it in queues
        }
        dlqs = [await self.attributes_of(name) for name in names if name]
        return Status(
            backlog=_unread(queues),
            in_hand=_in_hand(queues),
            dead_letters=sum(int(it[_COUNT]) + int(it[f"{_COUNT}NotVisible"]) for it in dlqs),
            note="what waits for a retry counts as in hand" if dlqs else "the queue has no DLQ",
        )


def _in_hand(queues: list[dict[str, Any]]) -> int:
    return sum(int(it[f"{_COUNT}NotVisible"]) for it in queues)


def _unread(queues: list[dict[str, Any]]) -> int:
    return sum(int(it[_COUNT]) + int(it[f"{_COUNT}Delayed"]) for it in queues)
