"""Count crashes, which RabbitMQ does not: it only says that a message has been delivered before.

A worker puts a note into the group's crash queue, takes it out again, and leaves it unacknowledged
for as long as it applies. If the worker dies, the broker returns the note to the queue. So the
notes that can be read there are those of dead workers, and no message has to be copied or moved.
"""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from ...app.errors import BrokerError
from ...app.ids import derived_id
from ...delivery.values import Delivery
from ..address import Address
from ..port import SEND_TIMEOUT
from .queues import CLASSIC

log = logging.getLogger("eventsource_fn")

ARGUMENTS = CLASSIC | {"x-message-ttl": 3_600_000}

_POST_SECONDS, _PAUSE_SECONDS = 3.0, 60.0
_RECONNECT_SECONDS = 6.0  # A live worker tries at least every 5 s.

# A note is `<worker> <subject>`. Its subject is this, or a message that is running alone.
_HAS_REDELIVERED = "redelivered"
_FIRST = "first:"  # before a message that has not yet crashed alone


class CrashNotes:
    def __init__(
        self, queue: str, address: Address, publish: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._queue = queue
        self._address = address
        self._publish = publish
        self._worker = uuid.uuid4().hex
        self._channel: Any = None
        self._tags: dict[str, int] = {}  # of this worker's notes, by subject
        self._redelivered: set[Delivery] = set()
        self._obsolete: set[str] = set()  # the subjects of notes that have served their purpose
        self._lock = asyncio.Lock()
        self._paused_until = 0.0

    async def use(self, channel: Any) -> None:
        """One of the connection that receives, so that notes and messages return together."""
        self._channel, self._tags, self._redelivered = channel, {}, set()
        await self._read()  # This removes our own notes, which a lost connection has returned.

    async def count(self, redelivered: Sequence[Delivery]) -> None:
        """Set `crashes`, `crashed_alone` and `crashed_alone_once`."""
        subjects: list[str] = []
        try:
            if not self._redelivered:
                await asyncio.sleep(0.1)  # The broker returns a dead worker's channels in turn.
            self._redelivered.update(redelivered)
            subjects = await self._read()
            if subjects and any(subject_of(each) in subjects for each in redelivered):
                # Its worker may only have lost its connection, and take the note back.
                await asyncio.sleep(_RECONNECT_SECONDS)
                subjects = await self._read()
            await self.post(_HAS_REDELIVERED)
        except BrokerError as error:
            log.warning("crashes are not being counted: %s", error)
        for delivery in redelivered:
            delivery.crashes = max(delivery.crashes, 1 + subjects.count(_HAS_REDELIVERED))
            if subjects:
                delivery.crashed_alone = subject_of(delivery) in subjects
                delivery.crashed_alone_once = _FIRST + subject_of(delivery) in subjects
        self._obsolete.update({_HAS_REDELIVERED}.intersection(subjects))

    async def settled(self, deliveries: Sequence[Delivery]) -> None:
        if self._redelivered:
            self._redelivered.difference_update(deliveries)
            blamed = [it for it in deliveries if it.crashed_alone or it.crashed_alone_once]
            if subjects := {start + subject_of(it) for it in blamed for start in ("", _FIRST)}:
                await self._read(removing=subjects)
            if not self._redelivered:
                await self.drop(_HAS_REDELIVERED)
                obsolete, self._obsolete = self._obsolete, set()
                if obsolete:
                    await self._read(removing=obsolete)

    async def post(self, subject: str) -> None:
        if not self._channel or subject in self._tags or time.monotonic() < self._paused_until:
            return
        try:
            await asyncio.wait_for(
                self._publish(f"{self._worker} {subject}".encode()), _POST_SECONDS
            )
        except (BrokerError, TimeoutError):
            # A broker that is short of memory takes no message, and needs to be drained.
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            log.warning("%s takes no notes, so crashes are not counted for now", self._queue)
            return
        for _ in range(50):  # Another worker may be reading it just now.
            await self._read(keeping=subject)
            if subject in self._tags:
                return
            await asyncio.sleep(0.02)

    async def drop(self, subject: str) -> None:
        if (tag := self._tags.pop(subject, None)) and not self._channel.is_closed:
            with self._address.failing_to(f"write to {self._queue} on"):
                await self._channel.basic_ack(tag)
                await self._channel.queue_declare(self._queue, passive=True)  # to confirm the ack

    async def drop_all(self) -> None:
        for subject in list(self._tags):
            await self.drop(subject)

    async def _read(self, removing: Collection[str] = (), keeping: str | None = None) -> list[str]:
        """The subjects of dead workers' notes."""
        channel, subjects, to_return = self._channel, [], []
        if channel is None or channel.is_closed:
            return []
        with self._address.failing_to(f"read {self._queue} on"):
            async with self._lock, asyncio.timeout(SEND_TIMEOUT):
                while (note := await channel.basic_get(self._queue)).body:
                    worker, _, subject = note.body.decode(errors="replace").partition(" ")
                    if worker == self._worker and subject == keeping and subject not in self._tags:
                        self._tags[subject] = note.delivery_tag
                    elif worker == self._worker or subject in removing:
                        # A note of our own comes back when the connection is lost: no crash.
                        await channel.basic_ack(note.delivery_tag)
                    else:
                        subjects.append(subject)
                        to_return.append(note.delivery_tag)
                for tag in to_return:
                    await channel.basic_nack(tag, requeue=True)
        return subjects


def alone_subject(delivery: Delivery) -> str:
    return ("" if delivery.crashed_alone_once else _FIRST) + subject_of(delivery)


def subject_of(delivery: Delivery) -> str:
    parcel = delivery.receipt[1]
    return derived_id(parcel.properties.message_id or "", parcel.body)
