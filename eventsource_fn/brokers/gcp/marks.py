"""What a group's workers tell each other: who lives, with which types, and what runs alone.

A message cannot be changed, and a label cannot be set without overwriting the others. So each mark
is a subscription to a topic that nothing is published to, and says nearly all in its name.
"""

from __future__ import annotations

import asyncio
import logging
import math
import re
import secrets
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec
from google.api_core.exceptions import NotFound, PermissionDenied

from ...app.ids import derived_id
from ...app.routes import ANY_TYPE
from . import wire
from .client import Client

log = logging.getLogger("eventsource_fn")

_PREFIX = "eventsource-fn"
_LIVE = re.compile(rf"{_PREFIX}-worker-(\w+)-(\w+)-(\d+)-(\d+)")
# The types are digests in the mark's labels, of which Pub/Sub takes 64 with 63 characters each.
_DIGEST, _PER_LABEL, _MOST_LABELS = 8, 7, 64
_KEPT_DEATHS, _KEPT_SECONDS = 10, 7 * 86_400


class Worker(msgspec.Struct, frozen=True):
    """Its latest mark. It makes a new one every third of its lease, and removes it as it stops."""

    path: str
    types: str  # a digest of them all
    made_at: float
    lease: float

    @property
    def overdue_at(self) -> float:
        """This is before its messages can come back, which takes two thirds of the lease."""
        return self.made_at + self.lease / 2


class Marks:
    def __init__(
        self, client: Client, names: wire.Names, types: Collection[str], lease: float
    ) -> None:
        self.fresh_for = min(lease / 6, 5)
        self.others: dict[str, Worker] = {}  # by id
        self.listed_at = -math.inf
        self._client, self._names, self._lease = client, names, lease
        too_many = len(types) > _PER_LABEL * _MOST_LABELS
        self._types = "".join(sorted(map(_digest, [ANY_TYPE] if too_many else types)))
        self._id = secrets.token_hex(6)
        self._own: list[str] = []  # with any that a failure has left behind
        self._alone: dict[str, str] = {}  # this worker's, by message
        self._listed: list[str] = []
        self._types_by_digest: dict[str, str] = {}
        self._listing = asyncio.Lock()
        self._is_denied = False  # the last try to make a mark was refused
        self._complete_at = -math.inf  # on time.monotonic()

    @property
    def are_complete(self) -> bool:
        """Whether a worker with no fresh mark can be taken for dead. The others are likely to be
        refused whenever this one is, so afterwards they get a lease's time to make theirs again.
        """
        return not self._is_denied and time.monotonic() >= self._complete_at

    @property
    def has_other_versions(self) -> bool:
        return any(it.types != _digest(self._types) for it in self._living())

    @property
    def dead(self) -> dict[str, Worker]:
        return {k: it for k, it in self.others.items() if it.overdue_at < self.listed_at}

    def died_alone(self, message_id: str) -> bool:
        return any(self._alone_path(worker, message_id) in self._listed for worker in self.dead)

    async def announce(self) -> None:
        made_at, lease = round(time.time() * 1000), round(self._lease * 1000)
        name = f"{_PREFIX}-worker-{self._id}-{_digest(self._types)}-{made_at}-{lease}"
        size = _DIGEST * _PER_LABEL
        starts = range(0, len(self._types), size)
        labels = {f"types-{at // size}": self._types[at : at + size] for at in starts}
        self._own.append(self._names.subscription(name))
        if not await self._make(self._own[-1], labels=labels):
            self._own.pop()
            return
        while len(self._own) > 1:
            await self._remove(self._own[0])
            del self._own[0]

    async def refresh(self) -> None:
        async with self._listing:
            if self._is_denied or (now := time.time()) < self.listed_at + self.fresh_for:
                return
            with self._client.address.failing_to("list the workers of"):
                topic = self._names.marks_topic
                pages = await self._client.call("list_topic_subscriptions", topic=topic)
                self._listed = sorted([path async for path in pages])
            self.listed_at, self.others = now, {}
            for path in self._listed:
                if (found := _LIVE.search(path)) and found[1] != self._id:
                    times = int(found[3]) / 1000, int(found[4]) / 1000
                    self.others[found[1]] = Worker(path, found[2], *times)

    async def is_handled(self, event_type: str) -> bool:
        await self.refresh()
        for worker in () if self._is_denied else self._living():
            if worker.types not in self._types_by_digest:
                if (mark := await self._client.subscription(worker.path)) is None:
                    return True  # Its mark was just replaced: postpone, and so ask again.
                self._types_by_digest[worker.types] = "".join(mark.labels.values())
            digests = re.findall(f".{{{_DIGEST}}}", self._types_by_digest[worker.types])
            if _digest(event_type) in digests or _digest(ANY_TYPE) in digests:
                return True
        return False

    async def mark_alone(self, message_id: str) -> None:
        if not self._is_denied:
            self._alone[message_id] = self._alone_path(self._id, message_id)
            await self._make(self._alone[message_id])

    async def unmark(self, message_ids: Collection[str]) -> None:
        for message_id in self._alone.keys() & message_ids:
            await self._remove(self._alone[message_id])
            self._alone.pop(message_id, None)

    async def forget_old_deaths(self) -> None:
        dead = sorted(self.dead.items(), key=lambda it: -it[1].made_at)
        for number, (name, worker) in enumerate(dead):
            age = self.listed_at - worker.made_at
            if age > _KEPT_SECONDS or (number >= _KEPT_DEATHS and age > 2 * worker.lease):
                for path in (it for it in self._listed if f"-{name}-" in it):
                    await self._remove(path)

    async def leave(self) -> None:
        await self.unmark(list(self._alone))
        while self._own:
            await self._remove(self._own.pop())

    def _living(self) -> list[Worker]:
        return [it for it in self.others.values() if it.made_at + it.lease > self.listed_at]

    def _alone_path(self, worker: str, message_id: str) -> str:
        return self._names.subscription(f"{_PREFIX}-alone-{worker}-{derived_id(message_id)[-12:]}")

    async def _make(self, path: str, **fields: object) -> bool:
        """False if it is not allowed."""
        with self._client.address.failing_to("mark this worker on"):
            try:
                await self._client.make_subscription(path, self._names.marks_topic, **fields)
            except PermissionDenied:
                if not self._is_denied:
                    log.warning(
                        "this worker may not make subscriptions to %s, so it cannot know the "
                        "others: a type with no handler is dead-lettered, and a message that kills "
                        "the process is not isolated; grant roles/pubsub.editor",
                        self._names.marks_topic,
                    )
                self._is_denied = True
                return False
        if self._is_denied:
            self._is_denied, self._complete_at = False, time.monotonic() + self._lease
        return True

    async def _remove(self, path: str) -> None:
        """A mark that may not be removed stays behind, like that of a worker that has died."""
        with (
            self._client.address.failing_to("remove a mark from"),
            suppress(NotFound, PermissionDenied),
        ):
            await self._client.call("delete_subscription", subscription=path)


def _digest(text: str) -> str:
    return derived_id(text)[:_DIGEST]
