"""Consume a group's queue; failed and postponed messages wait in the broker, in delay queues."""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from ...app.errors import BrokerError, ConfigurationError
from ...delivery.progress import Progress
from ...delivery.values import Delivery, Verdict
from ..letters import whole_number
from ..port import Consumer, CountsCrashes, Settings, TellsTypes, done_among
from . import crashes, index, wire
from .group import Membership
from .properties import fits
from .receiver import Receiver
from .sender import RabbitSender

log = logging.getLogger("eventsource_fn")

# A retry on its way from a delay queue to the work queue is counted in neither.
_EMPTY_LOOKS = 3
# In ms. A delay that has no queue of its own is made up of several waits in these.
_LADDER = (250, 1_000, 4_000, 30_000, 300_000)
# A quorum queue drops a message, by default after 20 returns. Before that it is replaced by a fresh
# copy at the queue's end: early, or where that would cost its place in the order, late.
_MOST_RETURNS, _MOST_RETURNS_IN_ORDER = 2, 15


class RabbitConsumer(RabbitSender, Consumer, CountsCrashes, TellsTypes):
    blames_only_the_hand = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._receiver = Receiver(settings)
        self.source, self.prefetch = self.names.source, settings.prefetch
        self._membership = Membership(settings, self.queues, self._receiver.link)
        self._notes_queue = f"{self.names.queue}.crashes"
        self._notes = crashes.CrashNotes(self._notes_queue, self.address, self._post_note)
        self._delays: dict[str, set[int]] = {}  # of the delay queues that each source has
        self._empty_looks = 0

    async def subscribe(self) -> None:
        await self._receiver.open()
        try:
            await self._declare()
            connection = self._receiver.channel.connection
            if await self.queues.declare_if_allowed(self._notes_queue, crashes.ARGUMENTS):
                with self.address.failing_to("connect to"):
                    await self._notes.use(await connection.channel())
            else:
                log.warning(
                    "this user may not declare %s, so a message that kills the process "
                    "cannot be told from the others",
                    self._notes_queue,
                )
            await self._membership.announce(connection)
        except BaseException:
            self._receiver.channel = None
            raise

    async def join(self) -> None:
        found = [await self.queues.look_up(queue) for queue in self.names.sources]
        if any(each is not None and each.consumer_count for each in found):
            await asyncio.sleep(self.answers_last)

    async def is_handled(self, event_type: str) -> bool:
        return await self._membership.is_handled(event_type)

    async def fetch(self, limit: int) -> list[Delivery]:
        if self._receiver.channel is None:
            self._empty_looks = 0
            await self.subscribe()
        self._receiver.check()
        if self.source.ordered and not await self._membership.activate():
            return []
        if not (deliveries := await self._receiver.take(limit)):
            return []
        self._empty_looks = 0
        if redelivered := [each for each in deliveries if each.receipt[1].is_redelivered]:
            await self._notes.count(redelivered)
        if redelivered or any(wire.WAIT_LEFT in each.headers for each in deliveries):
            return await self._pass_on(deliveries)
        return deliveries

    def keeps_progress_of(self, verdict: Verdict) -> bool:
        return wire.is_copied(verdict)

    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        await self._ack(done_among(verdicts))
        for verdict in verdicts:
            if verdict.progress and wire.is_copied(verdict):
                await self._replace_by_copy(verdict, verdict.progress)

    async def mark_alone(self, delivery: Delivery, is_alone: bool) -> None:
        await (self._notes.post if is_alone else self._notes.drop)(crashes.alone_subject(delivery))

    async def is_drained(self) -> bool:
        if not self._receiver.is_empty or (self.source.ordered and not self._membership.is_active):
            return False
        for queue in [*self._delay_queues, *self.names.sources]:
            if (found := await self.queues.look_up(queue)) is not None and found.message_count:
                self._empty_looks = 0
                return False
        self._empty_looks += 1
        return self._empty_looks >= _EMPTY_LOOKS

    async def close(self) -> None:
        with suppress(BrokerError):
            await self._notes.drop_all()
        await self._receiver.close()
        await self._membership.leave()
        await super().close()

    @property
    def _delay_queues(self) -> list[str]:
        return [wire.delay_queue(queue, ms) for queue, its in self._delays.items() for ms in its]

    async def _ack(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            await self._receiver.ack(deliveries)
            await self._notes.settled(deliveries)

    async def _replace_by_copy(self, verdict: Verdict, progress: Progress) -> None:
        delivery, milliseconds = verdict.delivery, round(verdict.delay * 1000)
        source = delivery.receipt[0]
        try:
            if source not in self._delays:
                await self._declare_delay_queues(source)
            queue, left = self._next_wait(source, milliseconds)
            longer = [each for each in self._delays[source] if each >= milliseconds]
            # A wait that need not be exact takes one queue rather than several. Only a queue's
            # head can expire, so it lasts at most as long as that queue's own delay.
            if is_rough := bool(milliseconds and longer and not verdict.is_timed):
                queue, left = wire.delay_queue(source, min(longer)), 0
            copy = wire.retry_copy(delivery, progress, left)
            async with self.link.using("connect to") as channel:
                if not fits(copy, channel):
                    copy = wire.retry_copy(delivery, Progress(progress.attempt))
            copy.expiration = str(milliseconds) if is_rough else None
            await self.publish([copy], queue=queue)
        except BrokerError:
            self._delays.pop(source, None)  # One of them may have been deleted.
            raise
        await self._ack([delivery])

    async def _pass_on(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Move those that are to wait longer, or need a fresh copy. Returns the others."""
        most_returns = _MOST_RETURNS_IN_ORDER if self.source.ordered else _MOST_RETURNS
        moves: defaultdict[str, dict[Delivery, wire.AmqpMessage]] = defaultdict(dict)
        for each in deliveries:
            source, headers = each.receipt[0], each.headers
            if each.crashed_alone:
                continue
            if wait := whole_number(headers.get(wire.WAIT_LEFT)):
                queue, left = self._next_wait(source, wait)
                moves[queue][each] = wire.fresh_copy(each, left)
            elif whole_number(headers.get(wire.RETURNS)) >= most_returns:
                moves[source][each] = wire.fresh_copy(each, 0)
        moved: set[Delivery] = set()
        for queue, copies in moves.items():
            try:
                await self.publish(list(copies.values()), queue=queue)
                moved.update(copies)
                await self._ack(list(copies))
            except BrokerError as error:  # Running early is better than not running at all.
                log.warning("messages were not moved to %s: %s", queue, error)
        return [each for each in deliveries if each not in moved]

    def _next_wait(self, source: str, milliseconds: int) -> tuple[str, int]:
        """The queue to wait in, and how long is left after that."""
        delays = self._delays.get(source)
        if not milliseconds or not delays:
            return source, 0
        step = max((each for each in delays if each <= milliseconds), default=min(delays))
        left = milliseconds - step
        return wire.delay_queue(source, step), left if left >= _LADDER[0] / 2 else 0

    async def _post_note(self, body: bytes) -> None:
        await self.publish(
            [wire.AmqpMessage(body, "", {}, wire.Properties(None))], self._notes_queue
        )

    async def _declare(self) -> None:
        names = self.names
        await self.declare_dlq()
        if not self.settings.sources:
            # eventsource-py declares the queue with exactly these, and fails if they differ.
            arguments = {
                "x-dead-letter-exchange": names.dlq_exchange,
                "x-dead-letter-routing-key": names.queue,
            }
            await self.queues.declare_bound(names.queue, arguments, names.exchange, "topic", "#")
        for queue in names.sources:
            if await self.queues.kind_of(queue) == "stream":
                raise ConfigurationError(
                    f"{queue} is a stream queue, which does not remember what a group has handled: "
                    "use a classic or a quorum queue"
                )
            await self._declare_delay_queues(queue)
        await index.announce(self, self._delay_queues)

    async def _declare_delay_queues(self, source: str) -> None:
        """One for each wait of the retry policy, and the ladder."""
        needed = {round(delay * 1000) for delay in self.settings.retry_delays} - {0}
        delays = set()
        for milliseconds in needed.union(_LADDER):
            # Only such a queue keeps an expired message until the work queue has confirmed it.
            arguments = {
                "x-queue-type": "quorum",
                "x-dead-letter-strategy": "at-least-once",
                "x-overflow": "reject-publish",
                "x-message-ttl": milliseconds,
                "x-dead-letter-exchange": "",
                "x-dead-letter-routing-key": source,
            }
            queue = wire.delay_queue(source, milliseconds)
            if await self.queues.declare_if_allowed(queue, arguments):
                delays.add(milliseconds)
        if not delays:
            raise BrokerError(
                f"{wire.delay_queue(source, min(_LADDER))} and the other delay queues do not exist "
                f"on {self.address}, and this user may not declare them"
            )
        self._delays[source] = delays
