"""Play Lambda's SQS mapping: real payloads into the real shim, and AWS's rules on its answer."""

from __future__ import annotations

import heapq
import itertools
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from ..app.errors import NO_HANDLER, ConfigurationError, HandlerDispatchError, UnfinishedError
from ..application import App
from ..brokers.aws import wire
from ..codec.encoding import Message
from ..engine.dedupe import MemoryStore
from ..engine.values import DONE, Cause, Delivery, Outcome, Verdict, publish_nowhere
from ..runtimes.aws import handler_for
from ..runtimes.host import Host
from ..stores import VARIABLE as DEDUPE_STORE
from .findings import UnresolvedError, known, number
from .functions import functions_of
from .payloads import LambdaContext, sqs_record
from .queues import declared_partial, queue_of, reports_failures
from .template import Template, Unknown, dig, text_of
from .triggers import Trigger, triggers_of

# With no redrive policy AWS goes on for days; the play assumes that nothing changes after this.
_RECEIVES_UNTIL_EXPIRY = 10


class SqsSetup(msgspec.Struct, frozen=True, kw_only=True):
    trigger: str
    queue: str
    is_fifo: bool
    batch_size: int
    timeout: int
    visibility: int
    reads_partial: bool
    dlq: str | None
    max_receives: int
    variables: dict[str, str]

    @classmethod
    def of(cls, template: Template, chosen: str | None) -> SqsSetup:
        functions = functions_of(template, chosen)
        triggers = [it for each in functions for it in triggers_of(each) if it.kind == "sqs"]
        if not triggers:
            raise ConfigurationError("the template has no SQS trigger to play")
        if len({trigger.function.name for trigger in triggers}) > 1:
            names = ", ".join(dict.fromkeys(trigger.function.name for trigger in triggers))
            raise ConfigurationError(f"several functions read SQS: choose {names} with --function")
        try:
            return cls._of(triggers[0])
        except UnresolvedError as error:
            raise ConfigurationError(
                f"cannot play {triggers[0].name}: {error}; --parameter KEY=VALUE gives values"
            ) from None

    @classmethod
    def _of(cls, trigger: Trigger) -> SqsSetup:
        function = trigger.function
        queue = queue_of(trigger)
        declared_partial(trigger)
        variables = (
            known(dig(function.properties, "Environment", "Variables"), "its variables") or {}
        )
        target = queue.redrive_target
        return cls(
            trigger=trigger.name,
            queue=queue.name,
            is_fifo=queue.is_fifo,
            batch_size=max(number(dig(trigger.properties, "BatchSize"), "BatchSize", 10), 1),
            timeout=function.timeout,
            visibility=queue.visibility,
            reads_partial=reports_failures(trigger),
            dlq=text_of("the DLQ" if isinstance(target, Unknown) else target) if target else None,
            max_receives=queue.max_receives if target else _RECEIVES_UNTIL_EXPIRY,
            variables={
                name: _variable(name, value)
                for name, value in (variables if isinstance(variables, dict) else {}).items()
            },
        )

    def describe(self) -> str:
        redrive = f"to {self.dlq} after {self.max_receives} receives" if self.dlq else "none"
        return (
            f"{self.trigger} reads {self.queue}: batches of {self.batch_size}, timeout "
            f"{self.timeout} s, partial responses {'on' if self.reads_partial else 'off'}, "
            f"redrive {redrive}"
        )


def _variable(name: str, value: Any) -> str:
    if not isinstance(value, Unknown):
        return text_of(value)
    # Our own variables hold URLs. The play never connects, so any URL will do.
    return "sqs://unresolved" if name.startswith("EVENTSOURCE_FN_") else ""


class _Stored(msgspec.Struct, eq=False):
    id: str
    entry: wire.Entry
    receives: int = 0

    @property
    def group(self) -> str | None:
        return self.entry.get("MessageGroupId")


class Player:
    def __init__(
        self,
        app: App,
        setup: SqsSetup,
        report: Callable[[Verdict, str], None],
        outage_limit: float = 0,
    ) -> None:
        self._setup = setup
        self._report = report
        self._verdicts: dict[str, Verdict] = {}
        self._explanation = ""
        host = Host(app)
        # Nothing may leave the process, whatever the variables name.
        host.report, host.outage_limit = self._hear, outage_limit
        host.store = MemoryStore() if setup.variables.get(DEDUPE_STORE) else None
        host.publish = host.publish and publish_nowhere
        host.dead_letter = host.dead_letter and _keep_dead_letter
        self._handler = handler_for(host)
        self._now = 0
        self._hidden: list[tuple[int, int, list[_Stored]]] = []  # by when they are visible again
        self._order = itertools.count()
        self._visible: deque[_Stored] = deque()

    def explain(self, verdict: Verdict) -> str:
        return self._explanation

    def run(self, messages: Iterator[Message]) -> None:
        is_fifo = self._setup.is_fifo
        fresh = (_Stored(str(uuid.uuid4()), wire.entry_of(each, is_fifo)) for each in messages)
        waiting: dict[str | None, list[_Stored]] = {}  # FIFO groups that have a message in flight
        while True:
            batch: list[_Stored] = []
            while len(batch) < self._setup.batch_size and (
                stored := self._visible.popleft() if self._visible else next(fresh, None)
            ):
                waiting.get(stored.group, batch).append(stored)
            if batch and (returned := self._invoke(batch)):
                wake = (self._now + self._setup.visibility, next(self._order), returned)
                heapq.heappush(self._hidden, wake)
                waiting |= {each.group: [] for each in returned if is_fifo}
            elif not batch and self._hidden:
                self._now, _, returned = heapq.heappop(self._hidden)
                self._visible += returned
                for group in dict.fromkeys(each.group for each in returned):
                    self._visible += waiting.pop(group, ())
            elif not batch:
                return

    def _invoke(self, batch: list[_Stored]) -> list[_Stored]:
        """The messages that stay in the queue."""
        setup = self._setup
        queue = setup.queue + ".fifo" * setup.is_fifo
        records = []
        for each in batch:
            each.receives += 1
            headers = wire.headers_of(each.entry["MessageAttributes"])
            body = each.entry["MessageBody"]
            records.append(sqs_record(body, each.id, queue, each.receives, each.group, headers))
        self._verdicts.clear()
        try:
            answer = self._handler({"Records": records}, LambdaContext(setup.timeout))
        except HandlerDispatchError:
            kept = {each.id for each in batch}
        else:
            listed = (answer or {}).get("batchItemFailures", []) if setup.reads_partial else []
            kept = {item["itemIdentifier"] for item in listed}
        return [each for each in batch if self._settle(each, each.id in kept)]

    def _hear(self, verdict: Verdict) -> None:
        if verdict.is_in_place:
            self._say(verdict, verdict.outcome, "again within this invocation")
        else:
            self._verdicts[verdict.delivery.id] = verdict

    def _settle(self, stored: _Stored, is_kept: bool) -> bool:
        """Whether the message comes back."""
        setup, verdict = self._setup, self._verdicts[stored.id]
        is_done = verdict.outcome in DONE
        if verdict.outcome is Outcome.HELD and not verdict.failures:
            reason = "not run, or cut off by the timeout"
            verdict = replace(verdict, failures=[(NO_HANDLER, UnfinishedError(reason))])
        if not is_kept and is_done:
            self._say(
                verdict, verdict.outcome, "to the DLQ, then deleted" if verdict.cause else "deleted"
            )
        elif not is_kept:
            self._say(verdict, "lost", "LOST: deleted, as the mapping ignores batchItemFailures")
        elif stored.receives < setup.max_receives:
            why = "its batch failed; " if is_done else ""
            later = replace(verdict, cause=None)
            self._say(later, Outcome.RETRY, f"{why}visible again in {setup.visibility} s")
            return True
        elif setup.dlq:
            failures = verdict.failures or [(NO_HANDLER, UnfinishedError("its batch kept failing"))]
            cause = Cause.of(failures, stored.receives, verdict.event_id, verdict.event_type)
            moved = f"SQS moves it to {setup.dlq}, where it has no cause"
            self._say(replace(verdict, cause=cause), Outcome.DEAD_LETTERED, moved)
        elif is_done:
            self._say(verdict, verdict.outcome, "repeated with its failing batch until it expires")
        else:
            self._say(verdict, "lost", "LOST: with no redrive policy, it fails until it expires")
        return False

    def _say(self, verdict: Verdict, outcome: str, explanation: str) -> None:
        self._explanation = explanation
        self._report(verdict, outcome)


async def _keep_dead_letter(delivery: Delivery, cause: Cause) -> None:
    """The verdict has the cause, which is all that the play does with it."""
