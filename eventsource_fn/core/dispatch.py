"""Run every handler of one event, and collect what each did."""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from .context import Context
from .decoding import Work
from .dedupe import Claim, DedupeStore
from .errors import ClaimedElsewhereError, ConfigurationError, HandlerAbortedError
from .feed import Job
from .handlers import Handler
from .ids import derived_id
from .lifespan import Lifespan
from .telemetry import Telemetry
from .text import describe, line
from .threads import Call

log = logging.getLogger("eventsource_fn.handlers")


class Dispatcher:
    def __init__(
        self,
        app_name: str,
        states: Mapping[Lifespan | None, Any],
        store: DedupeStore | None,
        dedupe_ttl: float,
    ) -> None:
        self._app_name = app_name
        self._states = states
        self._store = store
        self._dedupe_ttl = dedupe_ttl
        self._background: set[asyncio.Task[None]] = set()

    def dispatch(self, job: Job, work: Work) -> Awaitable[None]:
        """Leaves the results on `job`."""
        if job.feed.telemetry:
            return self._dispatch_traced(job, work, job.feed.telemetry)
        if len(work.handlers) == 1 and job.only is None:
            return self._run(job, work, work.handlers[0])
        return _run_all(job, work, self._run)

    async def _dispatch_traced(self, job: Job, work: Work, telemetry: Telemetry) -> None:
        async def run(job: Job, work: Work, handler: Handler) -> None:
            started = time.monotonic()
            with telemetry.handle(work, handler.name) as span:
                await self._run(job, work, handler)
                error = next((e for name, e in job.failures[before:] if name == handler.name), None)
                telemetry.handled(span, handler.name, started, error)

        before = len(job.failures)
        with telemetry.dispatch(work):
            await _run_all(job, work, run)

    async def _run(self, job: Job, work: Work, handler: Handler) -> None:
        try:
            if handler.is_bare:
                await handler.function(work.event)
            elif handler.dedupe:
                await self._call_once(job, work, handler)
            else:
                await self._call(job, work, handler)
        except BaseException as raised:
            if isinstance(raised, KeyboardInterrupt) and handler.is_async:
                raise  # A real Ctrl-C lands in whatever code the main thread is running.
            if job.verdict is None:  # Otherwise it was cut off, which is not its failure.
                job.failures.append((handler.name, error := _as_exception(raised)))
                if not isinstance(error, ClaimedElsewhereError):
                    log_failure(handler.name, error, work, job.attempt)

    async def _call_once(self, job: Job, work: Work, handler: Handler) -> None:
        if self._store is None:
            raise ConfigurationError(f"{handler.name} has dedupe, but was added after the start")
        claim = Claim(self._store, self._dedupe_key(work, handler))
        if not await claim.take():
            job.deduped += (handler.name,)
            return
        try:
            await self._call(job, work, handler)
            await claim.record(self._dedupe_ttl)
        except BaseException:
            # A thread that timed out may be in the middle of the side effect.
            if running := [
                c for c in job.threads if c.function is handler.function and not c.returned
            ]:
                running[-1].on_return.append(lambda: self._in_background(claim))
            else:
                await claim.release()
            raise

    def _in_background(self, claim: Claim) -> None:
        task = asyncio.create_task(claim.release())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    def _dedupe_key(self, work: Work, handler: Handler) -> str:
        if not callable(handler.dedupe):
            return derived_id(self._app_name, handler.name, work.id_scope, work.event_id)
        key = handler.dedupe(work.event)
        if key is None or key == "" or inspect.isawaitable(key):
            # Taken as a key, it would make every such event a duplicate of the first.
            raise ValueError(f"the dedupe function must return a key, not {key!r}")
        return derived_id(self._app_name, handler.name, "", str(key))

    async def _call(self, job: Job, work: Work, handler: Handler) -> None:
        timeout = handler.timeout
        ends = time.monotonic() + timeout if timeout else job.feed.deadline
        context = self._context(job, work, handler, ends) if handler.takes_context else None
        args = (work.event, context) if context else (work.event,)
        try:
            if timeout:
                await _with_timeout(job, handler, args, ends)
            elif handler.is_async:
                await handler.function(*args)
            else:
                await _call_plain(job, handler, args)
        finally:
            emitted = context._close() if context else ()
        if job.verdict is not None:
            raise asyncio.CancelledError  # It was cut off, and swallowed the cancellation.
        if emitted:
            if job.feed.publish is None:
                raise ConfigurationError(
                    f"{handler.name} emitted {line(emitted[0].event_type)}, which has nowhere "
                    "to go: set EVENTSOURCE_FN_EMIT_TO or --emit-to, or give app.dispatch a "
                    "publisher="
                )
            await job.feed.publish(*emitted)
            job.emitted += emitted

    def _context(self, job: Job, work: Work, handler: Handler, ends: float) -> Context:
        assert work.event
        return Context(
            work.event,
            (self._app_name, handler.name, work.id_scope),
            job.attempt,
            job.delivery.id,
            work.headers,
            self._states.get(handler.lifespan),
            min(ends, job.feed.deadline),
        )


async def _run_all(
    job: Job, work: Work, run: Callable[[Job, Work, Handler], Coroutine[Any, Any, None]]
) -> None:
    handlers = [each for each in work.handlers if job.only is None or each.name in job.only]
    tasks = [asyncio.create_task(run(job, work, handler)) for handler in handlers]
    results = await asyncio.gather(*tasks, return_exceptions=True)
    for handler, result in zip(handlers, results, strict=True):
        if result is not None:  # Its task was cancelled from outside.
            job.failures.append((handler.name, _as_exception(result)))
    job.failures.sort(key=lambda failure: failure[0])


async def _call_plain(job: Job, handler: Handler, args: tuple[Any, ...]) -> None:
    call = Call(handler.function, args)
    try:
        result, error = await call.future
    finally:
        if not call.returned:
            job.threads += (call,)
    if error is not None:
        raise error
    # A plain decorator around an async function.
    if result is not None and inspect.isawaitable(result):
        await result


async def _with_timeout(job: Job, handler: Handler, args: tuple[Any, ...], ends: float) -> None:
    cause = None
    try:
        async with asyncio.timeout(handler.timeout) as timer:
            await (handler.function(*args) if handler.is_async else _call_plain(job, handler, args))
    except Exception as error:
        if not timer.expired():
            raise
        cause = error.__cause__ or error  # Its traceback shows where the handler was waiting.
    # The timer alone misses a handler that blocked the loop and then returned.
    if timer.expired() or (handler.is_async and time.monotonic() > ends):
        raise TimeoutError(f"{handler.name} did not finish within {handler.timeout:g} s") from cause


def _as_exception(raised: BaseException) -> Exception:
    if isinstance(raised, Exception):
        return raised
    error = HandlerAbortedError(describe(raised))
    error.__cause__ = raised
    return error


def log_failure(name: str, error: Exception, work: Work, attempt: int) -> None:
    event_type, event_id = line(work.event_type), line(work.event_id)
    log.error(
        "%s failed on %s %s, attempt %d: %s",
        *(name, event_type or "(no type)", event_id, attempt, describe(error)),
        exc_info=error if work.handlers and not work.error else None,
        extra={"handler": name, "event_type": event_type, "event_id": event_id, "attempt": attempt},
    )
