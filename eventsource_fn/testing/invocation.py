"""Give a payload to the real Lambda shim, with nothing leaving the process."""

from __future__ import annotations

import copy
from typing import Any

from ..app.application import App
from ..app.errors import HandlerDispatchError
from ..concurrency.threads import is_in_event_loop
from ..delivery.letters import Cause
from ..delivery.values import Delivery, publish_nowhere
from ..hosts.function import Host
from ..runtimes import aws
from ..runtimes.aws.payloads import LambdaContext
from ..stores.memory import MemoryStore
from .delivery import FROM_LIFESPAN, Overrides, Recorder, Result, standing_in


def invoke(
    app: App,
    payload: Any,
    *,
    state: Any = FROM_LIFESPAN,
    overrides: Overrides = None,
    timeout: float = 30,
    after: Result | None = None,
) -> Result:
    """One invocation. What the function returned is in `response`, what it raised in `error`.

    With `after`, it is a redelivery, which finds the progress of that earlier invocation.
    """
    if is_in_event_loop():
        raise RuntimeError("call invoke from a plain test, not an async one")
    payload = _received_again(payload) if after else payload
    result, recorder, host = Result(), Recorder(), Host(app)

    async def keep(delivery: Delivery, cause: Cause) -> None:
        result.dead_letters.append(cause.letter_of(delivery.body, delivery.headers, app.name))

    host.report, host.dead_letter = recorder.attempt, keep
    result._store = (after and after._store) or MemoryStore()
    host.publish, host.open_store = publish_nowhere, lambda _: result._store
    with standing_in(app, state, overrides):
        try:
            result.response = aws.handler_for(host)(payload, LambdaContext(timeout))
        except HandlerDispatchError as error:
            result.error = error
        finally:
            aws.close(host)
    return recorder.add_to(result)


def _received_again(payload: Any) -> Any:
    """SQS counts its deliveries, and a first one has no progress to look for."""
    payload = copy.deepcopy(payload)
    for record in payload.get("Records", ()) if isinstance(payload, dict) else payload:
        if (attributes := record.get("attributes", {})).get("ApproximateReceiveCount") == "1":
            attributes["ApproximateReceiveCount"] = "2"
    return payload
