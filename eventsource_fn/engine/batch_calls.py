"""One call of a batch handler: it takes a pass of its gate, and one slot."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from ..app.errors import NotYetError
from ..app.events import RawEvent
from ..app.handlers import Handler
from ..app.ids import derived_id
from ..codec.decoding import Decoded
from .attempts import Crew
from .calls import Call
from .decide import Attempt
from .intake import Intake
from .telemetry import Trace
from .values import Delivery, HandlerResult
from .watchdog import CLEANUP_SECONDS


class Part(Protocol):
    delivery: Delivery
    decoded: Decoded
    attempt: Attempt


class _Turn:
    key = None
    runs_alone = False

    def __init__(self) -> None:
        self.has_come = asyncio.Event()

    def start(self) -> None:
        self.has_come.set()


class BatchCaller:
    def __init__(self, handler: Handler, intake: Intake, crew: Crew) -> None:
        self._handler, self._intake, self._crew = handler, intake, crew
        # A call that has timed out may hold any key, so all later batches wait for it.
        self._key = Handler, handler.name

    async def let_the_ready_ones_start(self) -> None:
        async with self._slot():
            pass

    def call_of(self, parts: Sequence[Part]) -> Call:
        first, intake = parts[0], self._intake
        decoded = first.decoded if len(parts) == 1 else _together([it.decoded for it in parts])
        attempt = max(it.attempt.number for it in parts)
        facts = first.delivery, self._key, attempt, intake
        return Call(self._handler, decoded, *facts, None, started=time.monotonic())

    async def run(self, parts: Sequence[Part], calls: list[Call]) -> tuple[Call, HandlerResult]:
        """The call is added to `calls` before it starts, since it may outlive this."""
        name, watchdog = self._handler.name, self._crew.watchdog
        while straggler := watchdog.straggler_ahead_of(self._key, ""):
            if waited := watchdog.overdue_by(straggler):
                # These events need not be at fault, so they wait as in an outage.
                kind = NotYetError if waited < self._intake.rules.outage_limit else TimeoutError
                error = kind(f"{name} ran out of time, and has still not returned")
                return self.call_of(parts), HandlerResult(name, error)
            await asyncio.sleep(0.1)
        gate, turn = self._crew.gates.get(name), _Turn()
        try:
            if gate and not gate.admits(turn, turn.start):
                await turn.has_come.wait()
            async with self._slot():
                if gate:
                    gate.start(turn)
                calls.append(call := self.call_of(parts))
                return call, await self._result_of(call)
        finally:
            if gate:
                gate.leave(turn)

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        self._crew.lanes.add(turn := _Turn())
        try:
            await turn.has_come.wait()
            yield
        finally:
            self._crew.lanes.remove(turn)

    async def _result_of(self, call: Call) -> HandlerResult:
        intake, crew, trace = self._intake, self._crew, None
        results: asyncio.Queue[HandlerResult] = asyncio.Queue()
        call.on_result = lambda _, result: results.put_nowait(result)
        if intake.telemetry:
            facts = intake.rules.source, call.decoded, call.delivery.id, call.attempt
            trace = Trace(intake.telemetry, intake.context, *facts)

        async def invoke() -> None:
            run = crew.invoker.invoke_batch
            results.put_nowait(await (trace.handle(call, run) if trace else run(call)))

        context = trace.dispatch(call.decoded) if trace else intake.context
        call.task = task = crew.tasks.loop.create_task(invoke(), context=context.copy())
        try:
            result = await results.get()
        except asyncio.CancelledError:
            call.log_cut_off()
            call.on_result = None
            crew.watchdog.interrupt(call)
            await asyncio.wait([task], timeout=CLEANUP_SECONDS)
            raise
        finally:
            call.on_result = None
            if trace:
                trace.end(None)
        if result.error is not None:
            intake.tracebacks.trim(result.handler, result.error)
        if intake.outlets.measure:
            intake.outlets.measure(call, result)
        return result


def _together(parts: list[Decoded]) -> Decoded:
    first = parts[0]
    assert first.event
    event_id = f"batch-of-{len(parts)}-{derived_id(*(it.event_id for it in parts))}"
    event = RawEvent(
        event_type=first.event_type,
        event_id=event_id,
        occurred_at=first.event.occurred_at,
        data=None,
    )
    return Decoded(first.event_type, event_id, {}, event, first.handlers, parts=tuple(parts))
