"""What a message waits for before its ordinary handlers run: its batches, and then its gates."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, Protocol

from ..app.handlers import Handler
from ..codec.decoding import Decoded
from .attempts import Crew
from .batches import Batcher, Member
from .decide import Attempt
from .gates import Gate
from .intake import Intake
from .results import Results
from .values import Delivery, HandlerResult

_arrivals = itertools.count()


class Message(Protocol):
    delivery: Delivery
    key: Hashable | None
    runs_alone: bool
    events: list[Decoded]
    results: Results
    attempt: Attempt
    admission: Any

    def wake(self) -> None: ...

    def acknowledge_if_done(self) -> bool: ...

    def decode_afresh(self) -> None: ...


class Admission:
    """Only the messages of apps with batch handlers or limits have one."""

    def __init__(self, message: Message, intake: Intake, crew: Crew) -> None:
        self._message, self._intake, self._crew = message, intake, crew
        self._arrival = next(_arrivals)
        self._gates: list[Gate] = []
        self._is_waiting = False
        self._ran_ahead: list[str] = []  # batch handlers that it has had before its key's turn
        self.member: Member | None = None

    @property
    def is_in_a_call(self) -> bool:
        return bool(self.member and self.member.is_taken)

    @property
    def has_all_results(self) -> bool:
        return bool(self._message.results) and not self._handlers_to_run()

    def is_granted(self) -> bool:
        """If not, the message is woken when it is worth asking again."""
        self._is_waiting = not self._has_had_its_batches() or not self._passes_the_gates()
        return not self._is_waiting

    def end_turn(self) -> None:
        self._is_waiting = False
        member, self.member = self.member, None
        if member and member.batcher:
            member.batcher.leave(member)
        while self._gates:
            self._gates.pop().leave(self)

    def will_run_again(self) -> None:
        """So must the later ones of its key, or this one's state would be written last."""
        for later in self._behind():
            if not later.member and not later._ran_ahead:
                break
            if later.member:
                later.member.is_void = True
            later.decode_afresh()
            while later._ran_ahead:
                del later._message.results[0, later._ran_ahead.pop()]

    def decode_afresh(self) -> Decoded:
        self._message.decode_afresh()
        return self._message.events[0]

    def followers(self, handler: Handler) -> Iterator[Member]:
        """The next ones of its key, up to one that a batch must not overtake."""
        for later in self._behind():
            is_free = later._intake is self._intake and not later.member
            if not is_free or not later._can_batch() or handler not in later._handlers_to_run():
                return
            yield later._member_for(handler)

    def _behind(self) -> Iterator[Admission]:
        return (later.admission for later in self._crew.lanes.behind(self._message))

    def _can_batch(self) -> bool:
        """The others reach a batch handler in lists of one."""
        message = self._message
        return len(message.events) == 1 and not message.runs_alone and not message.delivery.revoked

    def _handlers_to_run(self) -> list[Handler]:
        return [
            handler
            for place, event in enumerate(self._message.events)
            for handler in event.handlers
            if not event.error and (place, handler.name) not in self._message.results
        ]

    def _has_had_its_batches(self) -> bool:
        if self.member:
            return False
        if self._can_batch():
            for handler in self._message.events[0].handlers:
                if handler.batch and self._has_to_run(handler):
                    self._join_a_batch(handler)
                    return False
        return True

    def _has_to_run(self, handler: Handler) -> bool:
        message = self._message
        return not message.events[0].error and (0, handler.name) not in message.results

    def _join_a_batch(self, handler: Handler) -> None:
        batchers = self._intake.batchers
        if handler.name not in batchers:
            batchers[handler.name] = Batcher(handler, self._intake, self._crew)
        self.member = self._member_for(handler)
        batchers[handler.name].join(self.member)

    def _member_for(self, handler: Handler) -> Member:
        message = self._message
        delivery, decoded = message.delivery, message.events[0]
        return Member(self, self._arrival, delivery, decoded, message.key, message.attempt)

    def take_result(self, handler: Handler, result: HandlerResult | None) -> None:
        """With no result, the message is woken to join another batch."""
        self.member, message = None, self._message
        if result:
            message.results[0, handler.name] = result
        if not self._is_waiting:
            self._ran_ahead += [handler.name] if result else []
        elif not (self._needs_no_turn() and message.acknowledge_if_done()):
            self._wake()

    def _needs_no_turn(self) -> bool:
        """Every handler has run, and there is no span to record or straggler to wait for."""
        if self._intake.telemetry or self._crew.watchdog.stragglers:
            return False
        return not self._handlers_to_run()

    def _passes_the_gates(self) -> bool:
        gates = self._crew.gates
        calls = Counter(each.name for each in self._handlers_to_run() if each.name in gates)
        # Always in one order, so that two messages never wait for each other's pass.
        for name in sorted(calls):
            if gates[name] not in self._gates:
                self._gates.append(gates[name])
            if not gates[name].admits(self, self._wake):
                return False
        for name, count in calls.items():
            gates[name].start(self, count)
        self._ran_ahead.clear()
        return True

    def _wake(self) -> None:
        self._is_waiting = False
        self._message.wake()
