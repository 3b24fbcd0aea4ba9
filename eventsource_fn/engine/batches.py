"""Gather the events of a batch handler, and find each its own result by halving what fails."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Protocol

import msgspec

from ..app.errors import NotYetError, asked_delay, is_permanent
from ..app.handlers import Handler
from ..codec.decoding import Decoded
from .attempts import Crew
from .batch_calls import BatchCaller
from .calls import Call, log_failure
from .decide import Attempt, may_ask
from .dedupe import Claim
from .intake import Intake
from .tasks import Task
from .values import Delivery, HandlerResult


class Message(Protocol):
    member: Member | None

    def followers(self, handler: Handler) -> Iterable[Member]: ...

    def decode_afresh(self) -> Decoded: ...

    def take_result(self, handler: Handler, result: HandlerResult | None) -> None: ...


class Member(msgspec.Struct, eq=False):
    """One message in a batch."""

    message: Message
    arrival: int
    delivery: Delivery
    decoded: Decoded
    key: Hashable | None
    attempt: Attempt
    batcher: Batcher | None = None
    is_taken: bool = False
    is_void: bool = False  # its message has gone, or one ahead of it has to run again first
    claim: Claim | None = None


class Batcher:
    """For one handler and one intake."""

    def __init__(self, handler: Handler, intake: Intake, crew: Crew) -> None:
        self._handler, self._intake, self._crew = handler, intake, crew
        self._caller = BatchCaller(handler, intake, crew)
        self._waiting: dict[Member, None] = {}
        self._is_full = asyncio.Event()
        self._workers: dict[Task, set[Member]] = {}  # and whom each still owes a result

    def join(self, member: Member) -> None:
        member.batcher, self._waiting[member] = self, None
        if len(self._waiting) >= self._handler.batch:
            self._is_full.set()
        self._hire()

    def leave(self, member: Member) -> None:
        """A call that no message waits for any longer is cut off."""
        member.is_void = True
        self._waiting.pop(member, None)
        for worker, members in list(self._workers.items()):
            if member in members:
                members.remove(member)
                if not members:
                    del self._workers[worker]
                    worker.cancel()
                    self._intake.cancelled.add(worker)
                    worker.add_done_callback(self._intake.cancelled.discard)
                    self._crew.tasks.loop.call_soon(self._hire)

    def _hire(self) -> None:
        if self._waiting and len(self._workers) < (self._handler.concurrency or 1):
            owed: set[Member] = set()
            # Not eagerly, since the message that has just joined is still on its way to waiting.
            worker = self._intake.context.run(self._crew.tasks.start, self._work(owed))
            self._workers[worker] = owed

    async def _work(self, owed: set[Member]) -> None:
        if self._intake.rules.is_worker and len(self._waiting) < self._handler.batch:
            self._is_full.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_full.wait(), self._handler.batch_wait)
        await self._caller.let_the_ready_ones_start()
        members = self._take()
        owed.update(members)
        self._hire()
        await _Job(self._handler, self._intake, self._crew, self._caller, owed).run(members)
        self._workers = {task: its for task, its in self._workers.items() if its is not owed}
        self._hire()

    def _take(self) -> list[Member]:
        handler, size = self._handler, self._handler.batch
        members = list(itertools.islice(self._waiting, size))
        for first in [each for each in members if each.key is not None]:
            members += itertools.islice(first.message.followers(handler), size)
        members = sorted(members, key=lambda member: member.arrival)[:size]
        for member in members:
            self._waiting.pop(member, None)
            member.batcher, member.is_taken, member.message.member = self, True, member
        return members


class _Job:
    def __init__(
        self, handler: Handler, intake: Intake, crew: Crew, caller: BatchCaller, owed: set[Member]
    ) -> None:
        self._handler, self._intake, self._crew = handler, intake, crew
        self._caller, self._owed = caller, owed
        self._failures: dict[Member, HandlerResult] = {}
        self._blocked_keys: set[Hashable] = set()
        self._unhalved: list[Member] = []  # since the handler was down
        self._calls: list[Call] = []

    async def run(self, members: list[Member]) -> None:
        try:
            await self._halve(await self._admitted(members))
        finally:
            await self._release([it.claim for it in members if it.claim])
        # Only now is it known whether these failures were the start of an outage.
        if not self._is_down:
            for member in self._unhalved:
                del self._failures[member]
        for member in members:
            if member in self._owed:
                member.message.decode_afresh()
                self._report(member, self._failures.get(member))

    @property
    def _is_down(self) -> bool:
        return self._handler.name in self._crew.outages.down()

    async def _release(self, claims: list[Claim]) -> None:
        threads = [it.thread for it in self._calls if it.thread and not it.thread.has_returned]
        if threads:  # It may be in the middle of the side effect, so it keeps the claims.
            threads[-1].on_return = lambda: [self._crew.tasks.start(it.release()) for it in claims]
        else:
            await asyncio.gather(*(claim.release() for claim in claims))

    async def _admitted(self, members: list[Member]) -> list[Member]:
        if not self._handler.dedupe and not self._crew.outages.any_down:
            return members
        refusals = await asyncio.gather(*map(self._refusal_of, members))
        admitted = []
        for member, refusal in zip(members, refusals, strict=True):
            if self._may_run(member) and refusal is None:
                admitted.append(member)
            elif self._may_run(member) and refusal:
                self._conclude(member, refusal)
        # What blocks a key so far lies behind the admitted ones.
        self._blocked_keys.clear()
        return admitted

    async def _refusal_of(self, member: Member) -> HandlerResult | None:
        handler, outages, decoded = self._handler, self._crew.outages, member.decoded
        must_ask = self._intake.rules.is_worker and not member.attempt.is_first
        if must_ask and not outages.may_retry(handler.name, decoded.event_id):
            return HandlerResult(handler.name, NotYetError("not run, since it is down"))
        if not handler.dedupe:
            return None
        try:
            claim = self._crew.invoker.claim_for(handler, decoded)
            if await claim.take():
                member.claim = claim
                return None
            result = HandlerResult(handler.name, was_deduped=True)
        except Exception as error:
            if not isinstance(error, NotYetError):
                log_failure(handler.name, error, decoded, member.attempt.number)
            result = HandlerResult(handler.name, error)
        self._note(member, self._caller.call_of([member]), result)
        return result

    async def _halve(self, members: list[Member]) -> None:
        if not (members := list(filter(self._may_run, members))):
            return
        call, result = await self._caller.run(members, self._calls)
        if result.error is None:
            claims = [it.claim for it in members if it.claim]
            for member in members:
                member.claim = None
            await asyncio.gather(*map(self._crew.invoker.record, claims))
        elif len(members) > 1 and self._is_down and not is_permanent(result.error):
            self._unhalved += members
        elif len(members) > 1 and not self._postpones_all(result.error, members):
            for member in members:
                member.decoded = member.message.decode_afresh()
            await self._halve(members[: len(members) // 2])
            return await self._halve(members[len(members) // 2 :])
        for member in members:
            # An outage counts each event that fails, but one success is enough to end it.
            if result.error is not None or member is members[0]:
                self._note(member, call, result)
            self._conclude(member, result)
            if result.emitted:  # They are reported once.
                result = msgspec.structs.replace(result, emitted=())

    def _postpones_all(self, error: Exception, members: list[Member]) -> bool:
        rules = self._intake.rules
        return asked_delay(error) is not None and all(may_ask(it.attempt, rules) for it in members)

    def _may_run(self, member: Member) -> bool:
        return not member.is_void and member.key not in self._blocked_keys

    def _note(self, member: Member, call: Call, result: HandlerResult) -> None:
        if limit := self._intake.rules.outage_limit:
            own = msgspec.structs.replace(call, decoded=member.decoded)
            self._crew.outages.note(own, result, member.delivery.progress, limit)

    def _conclude(self, member: Member, result: HandlerResult) -> None:
        if result.error is None:
            return self._report(member, result)
        self._failures[member] = result
        if member.key is not None and self._intake.rules.waits_keep_the_key:
            self._blocked_keys.add(member.key)

    def _report(self, member: Member, result: HandlerResult | None) -> None:
        if member in self._owed:
            self._owed.remove(member)
            member.message.take_result(self._handler, None if member.is_void else result)
