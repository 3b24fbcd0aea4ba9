"""Call one handler, through a chain of just the steps that it needs."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..app.context import Context
from ..app.errors import ClaimedElsewhereError, ConfigurationError, DebuggerQuitError
from ..app.handlers import Handler
from ..app.ids import derived_id
from ..app.lifespan import Lifespan
from ..app.manifest import Manifest
from ..app.signatures import Function, Given, Need, with_overrides
from ..app.text import one_line
from ..codec.decoding import Decoded
from ..codec.emitting import Outbox
from .calls import Call, Run, current_call, finish
from .dedupe import Claim, Claims, DedupeStore
from .frames import forget_frames, is_from_the_debugger
from .tasks import Tasks
from .threads import ThreadCall
from .values import HandlerResult
from .watchdog import Watchdog

Step = Callable[[Call], Awaitable[HandlerResult | None]]  # None for a success with nothing to show

_EVENT = (Need(Given.EVENT, None),)
_EVENT_AND_CONTEXT = (*_EVENT, Need(Given.CONTEXT, None))


class Invoker:
    def __init__(
        self,
        manifest: Manifest,
        states: Mapping[Lifespan | None, Any],
        overrides: Mapping[Function, Function],
        store: DedupeStore | None,
        watchdog: Watchdog,
        tasks: Tasks,
    ) -> None:
        self._manifest = manifest
        self._states = states
        self._overrides = overrides
        self._claims = store and Claims(store, tasks)
        self._watchdog = watchdog
        self._tasks = tasks
        self._steps = {each.name: self._chain(each) for each in manifest.handlers_and_jobs}
        self._chains = self._steps | {
            n: self._once(self._steps[n]) for n in manifest.dedupe_handlers
        }

    def invoke_batch(self, call: Call) -> Awaitable[HandlerResult]:
        """Its caller has a dedupe claim for each event."""
        return self.invoke(call, self._steps)

    def claim_for(self, handler: Handler, decoded: Decoded) -> Claim:
        assert self._claims
        from ..codec.fingerprints import fingerprint_of

        key = self._dedupe_key(handler, decoded)
        if callable(handler.dedupe) or not decoded.event:  # A key function is taken at its word.
            return Claim(self._claims, key)
        fingerprint = fingerprint_of(decoded.event, decoded.body)
        return Claim(self._claims, key, decoded.event_id, fingerprint)

    async def record(self, claim: Claim) -> None:
        await claim.record(self._manifest.dedupe_ttl)

    async def invoke(self, call: Call, steps: Mapping[str, Step] | None = None) -> HandlerResult:
        """Whatever the handler raises is in the result."""
        name, decoded = call.handler.name, call.decoded
        app, headers = self._manifest.name, decoded.headers
        current_call.set((app, name, decoded.event_type, decoded.event_id, call.attempt, headers))
        try:
            return await (steps or self._chains)[name](call) or HandlerResult(name)
        except ClaimedElsewhereError as error:
            return HandlerResult(call.handler.name, error)
        except BaseException as raised:
            if isinstance(raised, KeyboardInterrupt) and call.handler.is_async:
                raise  # A real Ctrl-C lands in whatever code the main thread is running.
            if isinstance(raised, MemoryError):
                forget_frames(raised)  # They hold the memory that even logging this needs.
            if is_from_the_debugger(raised):
                self._tasks.fail(DebuggerQuitError("the debugger was quit"))
            return call.failed(raised)

    def _chain(self, handler: Handler) -> Step:
        run: Run = _on_the_loop if handler.is_async else _on_a_thread
        takes_context = handler.needs != _EVENT or bool(handler.middleware)
        if handler.needs not in (_EVENT, _EVENT_AND_CONTEXT):
            run = _with_providers(with_overrides(handler.needs, self._overrides))
        elif handler.needs == _EVENT and takes_context:
            run = _without_context(run)
        for middleware in reversed(handler.middleware):
            from .hooks import wrapped_in

            run = wrapped_in(middleware, run)
        timed = self._within(handler.timeout, run)
        if takes_context:
            return self._with_context(timed)
        return lambda call: timed(call, (call.decoded.argument_for(handler),))

    def _within(self, timeout: float, run: Run) -> Callable[..., Awaitable[None]]:
        async def timed(call: Call, arguments: tuple[Any, ...]) -> None:
            ends = time.monotonic() + timeout
            # A task that starts eagerly is running before anyone has been told of it.
            call.task = call.task or asyncio.current_task()
            self._watchdog.watch(call, ends)
            try:
                await run(call, arguments)
            except (Exception, asyncio.CancelledError) as error:
                if not call.has_timed_out:
                    raise
                # The cause's traceback shows where the handler was waiting.
                raise call.timeout_error() from error
            finally:
                self._watchdog.unwatch(call)
                if call.has_timed_out and call.task:
                    call.task.uncancel()
            # The timer alone misses a handler that blocked the loop and then returned.
            if call.has_timed_out or (call.handler.is_async and time.monotonic() > ends):
                raise call.timeout_error()

        return timed

    def _with_context(self, run: Run) -> Step:
        async def step(call: Call) -> HandlerResult | None:
            handler, decoded = call.handler, call.decoded
            assert decoded.event
            outbox = Outbox(decoded.event, (self._manifest.name, handler.name, decoded.id_scope))
            state = self._states.get(handler.lifespan)
            ends = min(time.monotonic() + handler.timeout, call.intake.deadline)
            delivery, intake = call.delivery, call.intake
            context = Context(
                outbox,
                handler.name,
                call.attempt,
                delivery.id,
                decoded.headers,
                state,
                ends,
                source=delivery.source or intake.rules.source.name,
                replayed=delivery.is_replayed,
                platform=intake.platform,
            )
            try:
                await run(call, (decoded.argument_for(handler), context))
            finally:
                emitted = outbox.close()
            call.raise_if_cut_off()
            if not emitted:
                return None
            if intake.outlets.publish is None:
                raise ConfigurationError(
                    f"{handler.name} emitted {one_line(emitted[0].event.event_type)}, which has "
                    "nowhere to go: set EVENTSOURCE_FN_EMIT_TO or --emit-to, or give "
                    "app.dispatch a publisher="
                )
            await intake.outlets.publish(emitted)
            return HandlerResult(handler.name, None, tuple(outbox.events))

        return step

    def _once(self, step: Step) -> Step:
        async def once(call: Call) -> HandlerResult | None:
            claim = self.claim_for(call.handler, call.decoded)
            if not await claim.take():
                return HandlerResult(call.handler.name, was_deduped=True)
            try:
                result = await step(call)
                call.raise_if_cut_off()
            except BaseException:
                if call.thread and not call.thread.has_returned:
                    # It may be in the middle of the side effect, so it keeps the claim.
                    call.thread.on_return = lambda: self._tasks.start(claim.release())
                else:
                    await claim.release()
                raise
            await self.record(claim)
            return result

        return once

    def _dedupe_key(self, handler: Handler, decoded: Decoded) -> str:
        app = self._manifest.name
        if not callable(handler.dedupe):
            return derived_id(app, handler.name, decoded.id_scope, decoded.event_id)
        key = handler.dedupe(decoded.event_for(handler))
        if key is None or key == "" or inspect.isawaitable(key):
            # Taken as a key, it would make every such event a duplicate of the first.
            raise ValueError(f"the dedupe function must return a key, not {key!r}")
        return derived_id(app, handler.name, "", str(key))


def _with_providers(needs: tuple[Need, ...]) -> Run:
    from .providers import Supply  # Only apps with providers pay for importing it.

    return lambda call, arguments: Supply(call, *arguments).run(needs)


def _without_context(run: Run) -> Run:
    return lambda call, arguments: run(call, arguments[:1])


async def _on_the_loop(call: Call, arguments: tuple[Any, ...]) -> None:
    if (result := await call.handler.function(*arguments)) is not None:
        await finish(result)


async def _on_a_thread(call: Call, arguments: tuple[Any, ...]) -> None:
    call.thread = ThreadCall(call.handler.function, arguments)
    result = await call.thread.result()
    if result is not None:
        await finish(await result if inspect.isawaitable(result) else result)
