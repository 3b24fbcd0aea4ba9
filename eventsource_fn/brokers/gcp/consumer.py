"""Pull a group's subscriptions, extending the deadline of whatever is in hand."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ...app.errors import BrokerError, ConfigurationError
from ...delivery.values import Delivery, Verdict
from ..leases import Leases
from ..port import Consumer, CountsCrashes, Settings, TellsTypes, done_among
from . import wire
from .client import LONGEST_DEADLINE, SHORTEST_DEADLINE
from .marks import Marks
from .sender import PubSubSender

log = logging.getLogger("eventsource_fn")

_PULL_SECONDS = 20.0  # A shorter pull often comes back empty although there are messages.
_QUIET_SECONDS = 5.0


class PubSubConsumer(PubSubSender, Consumer, TellsTypes, CountsCrashes):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.source = self.names.source(is_ordered=True)
        self.dlq = wire.last_part(self.names.dlq_topic)
        self.prefetch = settings.prefetch
        self._topics = self.names.subscriptions
        self._lease_seconds = min(math.ceil(settings.pending_idle_ms / 1000), LONGEST_DEADLINE)
        self.extend_every = self._lease_seconds / 3
        self._marks = Marks(self.client, self.names, settings.types, self._lease_seconds)
        self.answers_last = self._marks.fresh_for
        self._first_deadline = SHORTEST_DEADLINE  # of a message that was pulled a moment ago
        self._leases = Leases()
        self._pulls: dict[str, asyncio.Task[list[Delivery]]] = {}
        self._announcing: asyncio.Task[None] | None = None
        self._joined_at = self._busy_at = math.inf

    @property
    def can_tell(self) -> bool:
        return self._marks.are_complete

    async def subscribe(self) -> None:
        await self.ensure_dlq()
        found = [await self.client.ensure(*it, is_ordered=True) for it in self._topics.items()]
        for each in found:
            if each.push_config.push_endpoint:
                raise ConfigurationError(f"{each.name} pushes its messages: choose another --group")
            if each.expiration_policy.ttl:
                log.warning("%s is deleted with its messages if it stays idle", each.name)
        self._first_deadline = max(each.ack_deadline_seconds for each in found)
        self.source = self.names.source(is_ordered=all(it.enable_message_ordering for it in found))
        await self._marks.announce()

    async def join(self) -> None:
        await self._marks.refresh()
        if self._marks.has_other_versions:
            await asyncio.sleep(2 * self.answers_last)
        self._joined_at = self._busy_at = time.time()

    async def fetch(self, limit: int) -> list[Delivery]:
        # A pull is never cancelled to save time: what it had taken would wait out its deadline.
        for subscription in self._topics.keys() - self._pulls.keys() if limit else ():
            share = max(limit // len(self._topics), 1)
            self._pulls[subscription] = asyncio.create_task(self._pull(subscription, share))
        if not self._pulls:
            return []
        await asyncio.wait(self._pulls.values(), timeout=1, return_when=asyncio.FIRST_COMPLETED)
        done = next((name for name, pull in self._pulls.items() if pull.done()), None)
        return self._pulls.pop(done).result() if done else []

    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        if not (deliveries := done_among(verdicts)):
            return
        for subscription, ack_ids in _ack_ids(deliveries).items():
            await self.client.acknowledge(subscription, ack_ids)
        await self._marks.unmark([each.id for each in deliveries])
        self._leases.remove(deliveries)
        self._busy_at = time.time()

    async def extend(self) -> None:
        # In a task of its own, so as not to delay the deadlines: making a subscription can take
        # many seconds.
        if self._announcing is None or self._announcing.done():
            self._announcing = asyncio.create_task(self._announce())
        requested_at = time.monotonic()
        await self._hide(self._leases, self._lease_seconds)
        if self.source.ordered:
            self._leases.expire_at(requested_at + self._lease_seconds)

    async def is_handled(self, event_type: str) -> bool:
        return await self._marks.is_handled(event_type)

    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        if is_alone:
            await self._marks.mark_alone(delivery.id)
        else:
            await self._marks.unmark([delivery.id])

    async def is_drained(self) -> bool:
        """Pub/Sub cannot say. It is taken to be once it has long offered nothing, and what dead
        workers held has had time to come back. A worker that has yet to renew its mark may be dead.
        """
        if self._leases:
            return False
        await self._marks.refresh()
        unproven = [it for it in self._marks.others.values() if it.made_at < self._joined_at]
        all_back_at = [
            it.overdue_at + max(it.lease, self._first_deadline)
            for it in (*unproven, *self._marks.dead.values())
        ]
        quiet = 0.2 if self.client.emulator else _QUIET_SECONDS
        return time.time() > max([self._busy_at, *all_back_at]) + quiet

    async def close(self) -> None:
        self._leases.close()
        tasks = [*self._pulls.values(), *filter(None, [self._announcing])]
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=1)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._hide(self._leases, 0)
            await self._marks.leave()
        finally:
            await super().close()

    async def _pull(self, subscription: str, count: int) -> list[Delivery]:
        fresh, topic = [], self._topics[subscription]
        for record in await self.client.pull(subscription, count, _PULL_SECONDS):
            delivery = wire.delivery_of(record, topic, is_ordered=self.source.ordered)
            if in_hand := self._leases.get(delivery.source, delivery.id):
                in_hand.receipt.ack_id = (
                    record.ack_id
                )  # It was delivered again while still in hand.
            else:
                delivery.may_be_redelivered = _may_be_redelivered(record)
                self._leases.add([delivery])
                fresh.append(delivery)
        if fresh:
            with suppress(BrokerError):  # They are in hand now, and the next renewal tries again.
                await asyncio.gather(self._hide(fresh, self._lease_seconds), self._marks.refresh())
            self._count_crashes(fresh)
        return fresh

    def _count_crashes(self, deliveries: list[Delivery]) -> None:
        """A message may have been in the hand of each worker that has died since it was sent."""
        if not (dead := self._marks.dead.values()):
            return
        # Such messages come back within a lease. Any that come later are just an old backlog.
        all_back_at = max(self._joined_at, *(it.overdue_at + it.lease for it in dead))
        may_be_returning = time.time() < all_back_at + max(
            self._lease_seconds, self._first_deadline
        )
        for delivery in deliveries:
            record = delivery.receipt
            deaths = sum(it.overdue_at > record.published_at.timestamp() for it in dead)
            most = record.deliveries - 1 if record.deliveries else deaths * may_be_returning
            delivery.crashes = min(deaths, most)
            delivery.crashed_alone = self._marks.died_alone(delivery.id)

    async def _announce(self) -> None:
        with suppress(BrokerError):  # The renewal of the deadlines reports an outage.
            await self._marks.announce()
            await self._marks.forget_old_deaths()

    async def _hide(self, deliveries: Iterable[Delivery], seconds: int) -> None:
        for subscription, ack_ids in _ack_ids(deliveries).items():
            await self.client.hide(subscription, ack_ids, seconds)


def _may_be_redelivered(record: wire.Record) -> bool:
    """With no dead-letter policy, Pub/Sub does not say. But then some time has passed."""
    if record.deliveries or not record.published_at:
        return record.deliveries > 1
    return time.time() - record.published_at.timestamp() > 0.5


def _ack_ids(deliveries: Iterable[Delivery]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for each in deliveries:
        found.setdefault(each.receipt.subscription, []).append(each.receipt.ack_id)
    return found
