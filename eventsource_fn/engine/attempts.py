"""Call the handlers of a message, each in a task of its own, and gather their results."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from ..app.errors import NO_HANDLER, Failure, NotYetError
from ..app.text import one_line
from ..codec.decoding import Decoded
from .calls import Call, log_failure
from .decide import Attempt, failures_of
from .intake import Intake
from .invoke import Invoker
from .lanes import Lanes
from .outages import Outages
from .results import Results
from .tasks import Task, Tasks, start_eagerly
from .telemetry import Trace
from .values import Delivery, HandlerResult, Verdict
from .watchdog import Watchdog

if TYPE_CHECKING:
    from .gates import Gate

log = logging.getLogger("eventsource_fn")

_MOST_NOTED_TYPES = 1_000
_MOST_ASKED_TYPES = 20  # of one message


class Crew(msgspec.Struct):
    """What the attempts of all messages share."""

    invoker: Invoker
    lanes: Lanes[Any]
    watchdog: Watchdog
    outages: Outages
    tasks: Tasks
    gates: Mapping[str, Gate]  # by handler
    noted_types: set[tuple[str, bool]] = set()


class Message(Protocol):
    key: Hashable | None
    events: list[Decoded]
    attempt: Attempt
    results: Results  # A handler that has one from before a postponement is not called again.

    def hold(self) -> None: ...

    def acknowledge_if_done(self) -> bool: ...

    async def conclude(self) -> None: ...


class Run(msgspec.Struct, eq=False):
    """One turn of a message. It fills in the message's results, and then has it concluded."""

    message: Message
    delivery: Delivery
    intake: Intake
    crew: Crew
    is_alone: bool
    trace: Trace | None = None
    first_failures: tuple[str, ...] = ()  # handlers that had not failed this event in this process
    _errors: tuple[Failure, ...] = ()
    _is_cut_off: bool = False
    _place: int = -1  # of the event whose handlers are running
    _calls: dict[Call, None] = {}
    _between_calls: Task | None = None

    def start(self) -> None:
        for decoded in self.message.events:
            if decoded.is_unhandled:
                return self._go_on_in_a_task()
        if self.is_alone or not (self._call_handlers() or self.message.acknowledge_if_done()):
            self._go_on_in_a_task()
        return None

    def refuse(self, name: str, error: Exception) -> None:
        """End with this failure, and call no handler."""
        self._fail(0, name, error)
        self._place, self.is_alone = len(self.message.events), False
        self._go_on_in_a_task()

    def end(self, verdict: Verdict | None) -> None:
        if self.trace:
            self.trace.end(verdict)
        for name, error in self._errors:  # Only now, so that a dead letter's record has them.
            self.intake.tracebacks.trim(name, error)

    def cut_off(self) -> None:
        self._is_cut_off = True
        if self._between_calls:
            self._between_calls.cancel()
        for call in self._calls:
            if call.started:
                call.log_cut_off()
            call.on_result = None
            self.crew.watchdog.interrupt(call)
            if call.task:
                self.intake.cancelled.add(call.task)
                call.task.add_done_callback(self.intake.cancelled.discard)
        self._calls.clear()

    def _call_handlers(self) -> bool:
        """Those of the next event, if any. A message with several, as S3 sends, takes turns."""
        message, intake, crew, calls = self.message, self.intake, self.crew, self._calls
        attempt = message.attempt
        while not calls and self._place + 1 < len(message.events):
            self._place = place = self._place + 1
            decoded = message.events[place]
            if decoded.error:
                self._fail(place, NO_HANDLER, decoded.error)
                continue
            for handler in decoded.handlers:
                if (place, handler.name) in message.results:
                    continue
                if crew.outages.any_down and not self._may_call(handler.name, decoded):
                    self._fail(place, handler.name, NotYetError("not run, since it is down"))
                    continue
                key, number = message.key, attempt.number
                call = Call(handler, decoded, self.delivery, key, number, intake, self._give_up)
                calls[call] = None
        if not calls:
            return False
        self._between_calls = None
        context = self.trace.dispatch(decoded) if self.trace else intake.context
        for call in [*calls]:
            call.task = start_eagerly(crew.tasks.loop, self._call(call), context.copy())
        return True

    def _may_call(self, name: str, decoded: Decoded) -> bool:
        must_ask = self.intake.rules.is_worker and not self.message.attempt.is_first
        return not must_ask or self.crew.outages.may_retry(name, decoded.event_id)

    async def _call(self, call: Call) -> None:
        """The body of the call's own task."""
        crew = self.crew
        try:
            call.started = time.monotonic()
            if crew.lanes.is_burst_over(call.started):
                await crew.lanes.next_burst()
                call.started = time.monotonic()
            if call.started > self.intake.deadline:
                self.message.hold()
            if call not in self._calls:
                return
            invoke = crew.invoker.invoke
            result = await (self.trace.handle(call, invoke) if self.trace else invoke(call))
            if call in self._calls and self._collect(call, result):
                if self.is_alone or self._place + 1 < len(self.message.events):
                    self._go_on_in_a_task()
                elif not self.message.acknowledge_if_done():
                    await self.message.conclude()
        except Exception as error:
            crew.tasks.fail(error)

    def _collect(self, call: Call, result: HandlerResult) -> bool:
        """Whether that was the last call."""
        if result.error is not None:
            self._errors += ((result.handler, result.error),)
        if measure := self.intake.outlets.measure:
            measure(call, result)
        if limit := self.intake.rules.outage_limit:
            if result.error is not None and not self.crew.outages.has_failed(
                result.handler, call.decoded.event_id
            ):
                self.first_failures += (result.handler,)
            self.crew.outages.note(call, result, self.delivery.progress, limit)
        self.message.results[self._place, result.handler] = result
        call.on_result = None
        del self._calls[call]
        return not self._calls

    def _give_up(self, call: Call, result: HandlerResult) -> None:
        if self._collect(call, result):
            self._go_on_in_a_task()

    def _go_on_in_a_task(self) -> None:
        self.crew.tasks.start(self._go_on(), (self.trace or self.intake).context.copy())

    async def _go_on(self) -> None:
        """Whatever has to be awaited before, between and after the calls."""
        if self._is_cut_off:
            return
        self._between_calls = asyncio.current_task()
        mark_alone = self.intake.outlets.mark_alone if self.is_alone else None
        if self._place < 0:
            for decoded in self.message.events:
                if decoded.is_unhandled:
                    await self._ask_the_group(decoded)
            if mark_alone:
                await mark_alone(self.delivery, True)
        elif self._place + 1 < len(self.message.events):
            await asyncio.sleep(0)  # Or eager tasks would nest, one deeper for each event.
        if not self._call_handlers():
            if mark_alone:
                await mark_alone(self.delivery, False)
            self._between_calls = None
            if not self.message.acknowledge_if_done():
                await self.message.conclude()

    async def _ask_the_group(self, decoded: Decoded) -> None:
        """During a rolling deploy, another worker may have the handler that this one lacks."""
        ask = self.intake.outlets.is_handled_elsewhere
        name = one_line(decoded.event_type)
        named = dict.fromkeys((decoded.event_type, *decoded.other_types[:_MOST_ASKED_TYPES]))
        if is_elsewhere := bool(ask and any([await ask(each) for each in named])):
            decoded.error = NotYetError(f"another worker of the group handles {name}")
        elif not decoded.error or failures_of(
            [HandlerResult(NO_HANDLER, decoded.error)], self.intake.rules
        ):
            return
        noted = self.crew.noted_types
        if (name, is_elsewhere) not in noted and len(noted) < _MOST_NOTED_TYPES:
            noted.add((name, is_elsewhere))
            if is_elsewhere:
                log.info("leaving %s to another worker of the group, which handles it", name)
            else:
                log.info("skipping %s, which has no handler; app.ignore() quiets this", name)

    def _fail(self, place: int, name: str, error: Exception) -> None:
        """Record a failure for which no handler was called."""
        self.message.results[place, name] = result = HandlerResult(name, error)
        if not isinstance(error, NotYetError) and failures_of([result], self.intake.rules):
            log_failure(name, error, self.message.events[place], self.message.attempt.number)
