"""One call of one handler, and the record of its failure."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import itertools
import logging
import math
import time
import traceback
from collections.abc import Awaitable, Callable, Hashable, Mapping
from types import FrameType
from typing import Any

import msgspec

from ..app.errors import NO_HANDLER, ConfigurationError, Failure, HandlerAbortedError, asked_delay
from ..app.handlers import Handler
from ..app.text import describe, one_line
from ..codec.decoding import Decoded
from .intake import Intake
from .tasks import Task
from .threads import ThreadCall
from .values import Cause, Delivery, HandlerResult

log = logging.getLogger("eventsource_fn.handlers")

# The app, the handler, the event's type and id, the attempt, and the headers. Not the call itself,
# whose task has this context: the cycle would keep each message's body until a collection.
CallFacts = tuple[str, str, str, str, int, Mapping[str, str]]
current_call: contextvars.ContextVar[CallFacts | None] = contextvars.ContextVar(
    "eventsource_fn_call", default=None
)


class Call(msgspec.Struct, eq=False):
    handler: Handler
    decoded: Decoded
    delivery: Delivery
    key: Hashable | None
    attempt: int
    intake: Intake
    # Takes a result in place of the one that the task owes. None once nobody waits for a result.
    on_result: Callable[[Call, HandlerResult], None] | None
    serial: int = msgspec.field(default_factory=itertools.count().__next__)
    task: Task | None = None
    thread: ThreadCall | None = None
    started: float = 0.0  # like the other times here, on time.monotonic()
    ends: float = math.inf
    has_timed_out: bool = False
    awaited_since: float = 0.0  # as a straggler
    variables: contextvars.Context | None = None  # as they were where it failed

    @property
    def is_running(self) -> bool:
        is_on_thread = self.thread is not None and not self.thread.has_returned
        return is_on_thread or (self.task is not None and not self.task.done())

    @property
    def age(self) -> float:
        """Of its event when it started, in seconds. Clocks differ, so it may have been negative."""
        event, began = self.decoded.event, time.time() - (time.monotonic() - self.started)
        return max(began - event.occurred_at.timestamp(), 0) if event else 0

    def keep_variables(self) -> None:
        """For the failure's log record, which is written after middleware has reset them."""
        if self.variables is None:
            self.variables = contextvars.copy_context()

    def raise_if_cut_off(self) -> None:
        """A handler that swallows its cancellation has not succeeded."""
        if self.on_result is None:
            raise asyncio.CancelledError

    def raise_if_too_late(self) -> None:
        self.raise_if_cut_off()
        if self.has_timed_out or time.monotonic() > self.ends:
            raise self.timeout_error()

    def failed(self, raised: BaseException) -> HandlerResult:
        error = raised if isinstance(raised, Exception) else HandlerAbortedError(describe(raised))
        if error is not raised:
            error.__cause__ = raised
        if self.on_result:  # Otherwise it was cut off, which is not its failure.
            variables = contextvars.copy_context() if self.variables is None else self.variables
            variables.run(log_failure, self.handler.name, error, self.decoded, self.attempt)
        return HandlerResult(self.handler.name, error)

    def log_cut_off(self) -> None:
        event_type, event_id = one_line(self.decoded.event_type), one_line(self.decoded.event_id)
        logging.getLogger("eventsource_fn").warning(
            "cut off %s on %s %s after %.1f s; it has not been acknowledged",
            *(self.handler.name, event_type, event_id, time.monotonic() - self.started),
            extra={
                "handler": self.handler.name,
                "event_type": event_type,
                "event_id": event_id,
                "attempt": self.attempt,
            },
        )

    def log_stack(self) -> None:
        """Where it is waiting."""
        frames: list[FrameType] = []
        if self.thread and not self.thread.has_returned:
            frames = self.thread.frames()
        else:
            step: Any = self.task.get_coro() if self.task else None
            while frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
                frames.append(frame)
                step = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)
        theirs = (
            it for it in frames if not it.f_globals.get("__name__", "").startswith(__package__)
        )
        stack = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in theirs)
        name, decoded = self.handler.name, self.decoded
        message = "%s has been running for %.0f s on %s %s"
        facts = (
            name,
            time.monotonic() - self.started,
            *map(one_line, (decoded.event_type, decoded.event_id)),
        )
        # By hand, since `stack_info=True` would give the watchdog's own stack.
        logger, text = logging.getLogger("eventsource_fn"), "".join(stack.format()).rstrip()
        if logger.isEnabledFor(logging.WARNING):
            logger.handle(
                logger.makeRecord(
                    logger.name, logging.WARNING, __file__, 0, message, facts, None, sinfo=text
                )
            )

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"{self.handler.name} did not finish within {self.handler.timeout:g} s")


Run = Callable[[Call, tuple[Any, ...]], Awaitable[object]]  # the function, given its arguments


async def finish(returned: object) -> None:
    """A decorator may hand back what the handler's call gave it, with the body yet to run."""
    while inspect.iscoroutine(returned):
        returned = await returned
    if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        raise ConfigurationError("the handler returned a generator, whose body has not run")


def log_failure(name: str, error: Exception, decoded: Decoded, attempt: int) -> None:
    event_type, event_id = one_line(decoded.event_type), one_line(decoded.event_id)
    if (delay := asked_delay(error)) is not None:
        return log.info("%s asks for %s %s again in %g s", name, event_type, event_id, delay)
    log.error(
        "%s failed on %s %s, attempt %d: %s",
        *(name, event_type or "(no type)", event_id, attempt, describe(error)),
        exc_info=None if name == NO_HANDLER else error,
        extra={"handler": name, "event_type": event_type, "event_id": event_id, "attempt": attempt},
    )


def log_dead_letter(cause: Cause, failures: list[Failure], app: str) -> None:
    event_type, event_id = one_line(cause.event_type), one_line(cause.event_id)
    handlers = [each.handler for each in cause.failures]
    logging.getLogger("eventsource_fn.dead_letters").error(
        "dead-lettered %s %s after attempt %d: %s: %s",
        *(event_type or "(no type)", event_id, cause.attempts),
        *(cause.error_type, one_line(cause.message, 500)),
        exc_info=next((error for name, error in failures if name != NO_HANDLER), None),
        extra={
            "app": app,
            "handler": ", ".join(handlers),
            "event_type": event_type,
            "event_id": event_id,
            "attempt": cause.attempts,
            "error_type": cause.error_type,
        },
    )
