"""Tell crashes from retries, which SQS counts alike, and remember who was running alone."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Sequence

from ...app.errors import BrokerError
from ...delivery.values import Delivery
from .sender import SqsSender

log = logging.getLogger("eventsource_fn")

# A message cannot be changed, so the mark is a tag of its queue: this, and the message's id.
_TAG = "eventsource-fn:running-alone:"
_STALE_SECONDS = 24 * 3600
_MOST_REMEMBERED = 10_000


class Crashes:
    def __init__(self, sqs: SqsSender) -> None:
        self.can_mark = True
        self._sqs = sqs
        self._marked: set[Delivery] = set()
        self._to_unmark: set[Delivery] = set()
        # The messages that this worker has sent back: their next receive, and their crashes.
        self._retried: OrderedDict[str, tuple[int, int]] = OrderedDict()

    def expect_back(self, delivery: Delivery) -> None:
        self._retried[delivery.id] = delivery.receipt.receives + 1, delivery.crashes
        if len(self._retried) > _MOST_REMEMBERED:
            self._retried.popitem(last=False)

    async def count(self, deliveries: Sequence[Delivery], lease: float) -> None:
        """Set `crashes` to the most that there can have been, and `crashed_alone`."""
        for delivery in deliveries:
            received = delivery.receipt
            expected, crashes = self._retried.pop(delivery.id, (1, 0))
            # A dead worker's message stays hidden for at least two thirds of the lease.
            time_for = int((time.time() - received.first_received_at) / (lease * 2 / 3))
            delivery.crashes = max(min(crashes + received.receives - expected, time_for), 0)
            if delivery.is_suspect:
                delivery.attempt -= delivery.crashes
        suspects = [each for each in deliveries if each.is_suspect]
        for queue in {each.receipt.queue for each in suspects}:
            tags = (await self._call("list_queue_tags", queue)).get("Tags", {})
            for delivery in suspects:
                if _TAG + delivery.id in tags:
                    delivery.crashed_alone = True
                    self._marked.add(delivery)
            # SQS has moved these messages to the DLQ before any worker saw them again.
            oldest = str(int(time.time() - _STALE_SECONDS))
            if stale := [key for key, at in tags.items() if key.startswith(_TAG) and at < oldest]:
                await self._call("untag_queue", queue, TagKeys=stale)

    async def mark(self, delivery: Delivery) -> None:
        self._marked.add(delivery)
        self._to_unmark.discard(delivery)
        tags = {_TAG + delivery.id: str(int(time.time()))}
        if not await self._call("tag_queue", delivery.receipt.queue, Tags=tags):
            self._marked.discard(delivery)

    async def unmark(self, deliveries: Sequence[Delivery]) -> None:
        """Also those for which this has failed before, since a tag that is left would convict."""
        self._to_unmark |= self._marked.intersection(deliveries)
        self._marked -= self._to_unmark
        for each in list(self._to_unmark):
            if await self._call("untag_queue", each.receipt.queue, TagKeys=[_TAG + each.id]):
                self._to_unmark.discard(each)

    async def _call(
        self, operation: str, queue: str, **parameters: object
    ) -> dict[str, dict[str, str]]:
        """Empty if it failed: messages are handled whether or not they can be marked."""
        try:
            with self._sqs.address.failing_to(f"use the tags of the queue {queue} of"):
                url = await self._sqs.url_of(queue)
                reply = dict(await self._sqs.client.call(operation, QueueUrl=url, **parameters))
        except BrokerError as error:
            if self.can_mark:
                log.warning(
                    "%s; a message that kills the process is left to the redrive policy", error
                )
            self.can_mark = False
            return {}
        self.can_mark = self.can_mark or operation == "tag_queue"
        return reply
