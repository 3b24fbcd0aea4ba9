"""What the players share: the function, and the report of what became of each message."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from ...app.application import App
from ...app.errors import NO_HANDLER, HandlerDispatchError, UnfinishedError
from ...app.variables import DEDUPE_STORE, PREFIX
from ...codec.encoding import Message
from ...delivery.letters import Cause
from ...delivery.values import DONE, Delivery, Outcome, Verdict, publish_nowhere
from ...hosts.function import Host
from ...runtimes.aws import UnknownPayloadError, handler_for
from ...runtimes.aws.payloads import LambdaContext
from ...stores import open_store, stand_in_for_store
from ..template.triggers import Trigger
from ..template.values import Unknown, dig, known, text_of

# With no limit AWS goes on for days; the play assumes that nothing changes after so many tries.
TRIES_UNTIL_EXPIRY = 10


class Player(ABC):
    service: str
    dlq: str | None = None
    is_ordered = False

    def __init__(self, trigger: Trigger) -> None:
        self.trigger = trigger
        self.timeout = trigger.function.timeout
        known(dig(trigger.function.properties, "Environment", "Variables"), "its variables")
        self.verdicts: dict[str, Verdict] = {}  # of the last invocation, by message
        self._explanation = ""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def run(self, messages: Iterator[Message]) -> None: ...

    def start(self, app: App, report: Callable[[Verdict, str], None], outage_limit: float) -> None:
        for name, value in self.trigger.function.variables.items():
            if name.startswith(PREFIX):  # Most hold URLs. The play never connects, so any will do.
                os.environ[name] = (
                    "sqs://unresolved" if isinstance(value, Unknown) else text_of(value)
                )
        host = Host(app)
        # Nothing may leave the process, whatever the variables name.
        host.report, host.outage_limit = self._hear, outage_limit
        host.open_store = stand_in_for_store if os.environ.get(DEDUPE_STORE) else open_store
        host.publish = host.publish and publish_nowhere
        host.dead_letter = host.dead_letter and _keep_dead_letter
        self._report, self._handler = report, handler_for(host)

    def explain(self, verdict: Verdict) -> str:
        return self._explanation

    def invoke(self, payload: Any) -> set[Any] | None:
        """The identifiers in its partial response; None if it has raised."""
        self.verdicts.clear()
        try:
            answer = self._handler(payload, LambdaContext(self.timeout)) or {}
        except (HandlerDispatchError, UnknownPayloadError) as error:
            nothing = Verdict(
                Outcome.RETRY, Delivery(b"", ""), "", "", 1, (), failures=[(NO_HANDLER, error)]
            )
            self.verdicts = self.verdicts or {"": nothing}
            return None
        return {item["itemIdentifier"] for item in answer.get("batchItemFailures", ())}

    def say_done(self, verdict: Verdict, explanation: str) -> None:
        """The platform has let go of it, whether or not it was handled."""
        if verdict.outcome in DONE:
            return self.say(
                verdict, verdict.outcome, "to the DLQ, then " * bool(verdict.cause) + explanation
            )
        return self.say(
            verdict, "lost", f"LOST: {explanation}, as the mapping ignores batchItemFailures"
        )

    def say_again(self, verdict: Verdict, explanation: str) -> None:
        why = "its batch failed; " if verdict.outcome in DONE else ""
        self.say(replace(verdict, cause=None), Outcome.RETRY, why + explanation)

    def say_moved(self, verdict: Verdict, attempts: int, explanation: str) -> None:
        failures = _with_a_reason(verdict).failures
        failures = failures or [(NO_HANDLER, UnfinishedError("its batch kept failing"))]
        cause = Cause.of(failures, attempts, verdict.event_id, verdict.event_type)
        self.say(replace(verdict, cause=cause), Outcome.DEAD_LETTERED, explanation)

    def say(self, verdict: Verdict, outcome: str, explanation: str) -> None:
        self._explanation = explanation
        self._report(_with_a_reason(verdict), outcome)

    def _hear(self, verdict: Verdict) -> None:
        if verdict.is_in_place:
            self.say(verdict, verdict.outcome, "again within this invocation")
        else:
            self.verdicts[verdict.delivery.id] = verdict


def _with_a_reason(verdict: Verdict) -> Verdict:
    if verdict.outcome is not Outcome.HANDED_BACK or verdict.failures:
        return verdict
    reason = UnfinishedError("not run, or cut off by the timeout")
    return replace(verdict, failures=[(NO_HANDLER, reason)])


async def _keep_dead_letter(delivery: Delivery, cause: Cause) -> None:
    """The verdict has the cause, which is all that the play does with it."""
