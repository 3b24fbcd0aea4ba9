"""One call of one handler, and the record of its failure."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable

import msgspec

from ..app.errors import NO_HANDLER, HandlerAbortedError
from ..app.handlers import Handler
from ..app.text import describe, one_line
from ..codec.decoding import Decoded
from .tasks import Task
from .threads import ThreadCall
from .values import HandlerResult, Publish

log = logging.getLogger("eventsource_fn.handlers")


class Call(msgspec.Struct, eq=False):
    handler: Handler
    decoded: Decoded
    message_id: str
    key: Hashable | None
    attempt: int
    deadline: float  # the function's; like the other times here, on time.monotonic()
    publish: Publish | None
    # Takes a result in place of the one that the task owes. None once nobody waits for a result.
    on_result: Callable[[Call, HandlerResult], None] | None
    task: Task | None = None
    thread: ThreadCall | None = None
    started: float = 0.0
    has_timed_out: bool = False

    @property
    def is_running(self) -> bool:
        is_on_thread = self.thread is not None and not self.thread.has_returned
        return is_on_thread or (self.task is not None and not self.task.done())

    def failed(self, raised: BaseException) -> HandlerResult:
        error = raised if isinstance(raised, Exception) else HandlerAbortedError(describe(raised))
        if error is not raised:
            error.__cause__ = raised
        if self.on_result:  # Otherwise it was cut off, which is not its failure.
            log_failure(self.handler.name, error, self.decoded, self.attempt)
        return HandlerResult(self.handler.name, error)

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"{self.handler.name} did not finish within {self.handler.timeout:g} s")


def log_failure(name: str, error: Exception, decoded: Decoded, attempt: int) -> None:
    event_type, event_id = one_line(decoded.event_type), one_line(decoded.event_id)
    log.error(
        "%s failed on %s %s, attempt %d: %s",
        *(name, event_type or "(no type)", event_id, attempt, describe(error)),
        exc_info=None if name == NO_HANDLER else error,
        extra={"handler": name, "event_type": event_type, "event_id": event_id, "attempt": attempt},
    )
