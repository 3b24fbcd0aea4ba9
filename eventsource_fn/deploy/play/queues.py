"""Lambda's mapping for an SQS queue."""

from __future__ import annotations

import heapq
import itertools
import uuid
from collections import deque
from collections.abc import Iterator

import msgspec

from ...brokers.aws import wire
from ...codec.encoding import Message
from ...delivery.values import DONE
from ...runtimes.aws.payloads import sqs_record
from ..template.queues import queue_of
from ..template.triggers import Trigger
from ..template.values import Unknown, text_of
from .player import TRIES_UNTIL_EXPIRY, Player


class _Stored(msgspec.Struct, eq=False):
    id: str
    entry: wire.Entry
    receives: int = 0

    @property
    def group(self) -> str | None:
        return self.entry.get("MessageGroupId")


class QueuePlayer(Player):
    service = "SQS"

    def __init__(self, trigger: Trigger) -> None:
        super().__init__(trigger)
        queue = queue_of(trigger)
        self._queue, self.is_ordered, self._visibility = queue.name, queue.is_fifo, queue.visibility
        self._batch_size = max(trigger.number("BatchSize", 10), 1)
        self._reads_partial = trigger.reports_failures()
        if target := queue.redrive_target:
            self.dlq = "the DLQ" if isinstance(target, Unknown) else text_of(target)
        self._max_receives = queue.max_receives if target else TRIES_UNTIL_EXPIRY
        self._now = 0
        self._hidden: list[tuple[int, int, list[_Stored]]] = []  # by when they are visible again
        self._order = itertools.count()
        self._visible: deque[_Stored] = deque()

    def describe(self) -> str:
        redrive = f"to {self.dlq} after {self._max_receives} receives" if self.dlq else "none"
        return (
            f"{self.trigger.name} reads {self._queue}: batches of {self._batch_size}, timeout "
            f"{self.timeout} s, partial responses {'on' if self._reads_partial else 'off'}, "
            f"redrive {redrive}"
        )

    def run(self, messages: Iterator[Message]) -> None:
        is_fifo = self.is_ordered
        fresh = (_Stored(str(uuid.uuid4()), wire.entry_of(each, is_fifo)) for each in messages)
        waiting: dict[str | None, list[_Stored]] = {}  # FIFO groups that have a message in flight
        while True:
            batch: list[_Stored] = []
            while len(batch) < self._batch_size and (
                stored := self._visible.popleft() if self._visible else next(fresh, None)
            ):
                waiting.get(stored.group, batch).append(stored)
            if batch and (returned := self._invoke(batch)):
                wake = (self._now + self._visibility, next(self._order), returned)
                heapq.heappush(self._hidden, wake)
                waiting |= {each.group: [] for each in returned if is_fifo}
            elif not batch and self._hidden:
                self._now, _, returned = heapq.heappop(self._hidden)
                self._visible += returned
                for group in dict.fromkeys(each.group for each in returned):
                    self._visible += waiting.pop(group, ())
            elif not batch:
                return

    def _invoke(self, batch: list[_Stored]) -> list[_Stored]:
        """The messages that stay in the queue."""
        queue, records = self._queue + ".fifo" * self.is_ordered, []
        for each in batch:
            each.receives += 1
            headers = wire.headers_of(each.entry["MessageAttributes"])
            body = each.entry["MessageBody"]
            records.append(sqs_record(body, each.id, queue, each.receives, each.group, headers))
        failed = self.invoke({"Records": records})
        kept = {it for it in batch if failed is None or (self._reads_partial and it.id in failed)}
        return [each for each in batch if self._settle(each, each in kept)]

    def _settle(self, stored: _Stored, is_kept: bool) -> bool:
        """Whether the message comes back."""
        verdict = self.verdicts[stored.id]
        if not is_kept:
            self.say_done(verdict, "deleted")
        elif stored.receives < self._max_receives:
            self.say_again(verdict, f"visible again in {self._visibility} s")
            return True
        elif self.dlq:
            self.say_moved(
                verdict, stored.receives, f"SQS moves it to {self.dlq}, where it has no cause"
            )
        elif verdict.outcome in DONE:
            self.say(verdict, verdict.outcome, "repeated with its failing batch until it expires")
        else:
            self.say(verdict, "lost", "LOST: with no redrive policy, it fails until it expires")
        return False
