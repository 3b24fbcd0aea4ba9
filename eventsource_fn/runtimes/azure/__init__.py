"""Azure Functions, Python v2 model: each call registers one trigger on a `FunctionApp`."""

from __future__ import annotations

import asyncio
import functools
import math
import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, List  # noqa: UP035

from ...app.application import App, manifest_of
from ...app.events import tick_of
from ...brokers import import_with_extra
from ...brokers.azure.wire import opened
from ...brokers.letters import as_text
from ...codec.encoding import PARTITION_KEY, encode
from ...codec.times import read_time
from ...delivery.values import Delivery, Outcome, Source, raise_unless_done
from ...hosts.function import Host
from .timer import Timer

if TYPE_CHECKING:
    import azure.functions as func
else:
    func = import_with_extra("azure.functions", "azure")

__all__ = ["event_hub", "service_bus_queue", "service_bus_topic", "storage_queue", "timers"]

_CONSUMPTION_PLAN_TIMEOUT = 300.0
_MARGIN = 2.0
# A message's own properties, and their names as headers. `label` is the older name of `subject`.
_SERVICE_BUS = (
    ("label", "subject"),
    ("content_type", "content-type"),
    ("session_id", PARTITION_KEY),
    *((name, name) for name in ("subject", "correlation_id", "reply_to", "to")),
)
_BYTES = func.DataType.BINARY  # Otherwise the host decodes bodies, and writes JSON ones anew.


def service_bus_queue(
    functions: func.FunctionApp, app: App, *, queue: str, connection: str, sessions: bool = False
) -> None:
    """One message per invocation: the locks of a batch are not renewed."""
    trigger = functions.service_bus_queue_trigger(
        "message", connection, queue, data_type=_BYTES, is_sessions_enabled=sessions
    )
    _register(functions, f"service_bus_{queue}", trigger, _service_bus(app, queue, sessions))


def service_bus_topic(
    functions: func.FunctionApp,
    app: App,
    *,
    topic: str,
    subscription: str,
    connection: str,
    sessions: bool = False,
) -> None:
    trigger = functions.service_bus_topic_trigger(
        "message", connection, topic, subscription, data_type=_BYTES, is_sessions_enabled=sessions
    )
    name = f"service_bus_{topic}_{subscription}"
    _register(functions, name, trigger, _service_bus(app, topic, sessions))


def storage_queue(functions: func.FunctionApp, app: App, *, queue: str, connection: str) -> None:
    host, source = _host(app), Source(system="azure_queue_storage", name=queue)

    async def run(message: func.QueueMessage) -> None:
        body, headers = opened(message.get_body())
        delivery = Delivery(body, message.id or "", headers, message.dequeue_count or 1)
        delivery.sent_at = message.insertion_time
        raise_unless_done(await host.invoke(source, [delivery], platform=message))

    _register(
        functions,
        f"storage_{queue}",
        functions.queue_trigger("message", queue, connection, data_type=_BYTES),
        run,
    )


def event_hub(
    functions: func.FunctionApp,
    app: App,
    *,
    hub: str,
    connection: str,
    consumer_group: str = "$Default",
) -> None:
    """Always with unlimited retry: with any limit, the checkpoint moves past a failure."""
    host = _host(app)
    source = Source(
        system="eventhubs", name=hub, group=app.name, shared=True, ordered=True, retry_in_place=True
    )

    # Azure's worker refuses to load `list[...]`.
    async def run(events: List[func.EventHubEvent], context: func.Context) -> None:  # noqa: UP006
        # With dead letters the engine counts for itself; else the batch's retries are the count.
        attempt = 1 if host.dead_letter else _attempt(context)
        deliveries = [
            _hub_delivery(hub, event, index, attempt) for index, event in enumerate(events)
        ]
        raise_unless_done(await host.invoke(source, deliveries, platform=context))

    trigger = functions.event_hub_message_trigger(
        "events",
        connection,
        hub,
        data_type=_BYTES,
        cardinality=func.Cardinality.MANY,
        consumer_group=consumer_group,
    )
    _register(functions, f"event_hub_{hub}", trigger, run, retries=-1)


def timers(functions: func.FunctionApp, app: App) -> None:
    """One timer for each of the app's jobs, with the app's number of retries."""
    for name, schedule in manifest_of(app).schedules.items():
        _timer(functions, app, name, Timer(schedule))


def _timer(functions: func.FunctionApp, app: App, job: str, plan: Timer) -> None:
    host, source = _host(app), Source(system="schedule", name=job)

    async def run(timer: func.TimerRequest, context: func.Context) -> None:
        expected = (getattr(timer, "schedule_status", None) or {}).get("Next")
        if instant := plan.due(expected, timer.past_due, datetime.now(UTC)):
            tick = tick_of(job, instant)
            delivery = Delivery(encode(tick).body, tick.event_id, attempt=_attempt(context))
            raise_unless_done(await host.invoke(source, [delivery], platform=context))

    trigger = functions.timer_trigger(
        "timer", plan.expression, run_on_startup=False, use_monitor=True
    )
    _register(
        functions, f"job_{job}", trigger, run, retries=manifest_of(app).policy.of(job).max_retries
    )


def _service_bus(app: App, name: str, sessions: bool) -> Callable[..., Any]:
    host, source = _host(app), Source(system="servicebus", name=name, ordered=sessions)

    async def run(message: func.ServiceBusMessage) -> None:
        delivery = Delivery(
            message.get_body(),
            message.message_id or f"{name}-{message.sequence_number}",
            {header: str(it) for key, header in _SERVICE_BUS if (it := getattr(message, key, None))}
            | _headers(message.application_properties or message.user_properties),
            message.delivery_count or 1,
            (name, message.session_id) if sessions else None,
            source=name,
            sent_at=message.enqueued_time_utc,
        )
        ends = min(time.time() + host.timeout, _lock_end(message))
        verdicts = await host.invoke(source, [delivery], platform=message)
        if verdicts[0].outcome is Outcome.RETRY:
            # Service Bus has no backoff: it would use up all its deliveries within seconds.
            await asyncio.sleep(min(verdicts[0].delay, ends - time.time() - _MARGIN))
        raise_unless_done(verdicts)

    return run


def _lock_end(message: func.ServiceBusMessage) -> float:
    """Its host may renew the lock, but need not."""
    moment = read_time(message.locked_until or getattr(message, "locked_until_utc", None))
    return moment.timestamp() if moment else math.inf


def _hub_delivery(hub: str, event: func.EventHubEvent, index: int, attempt: int) -> Delivery:
    # The events of a batch all share one `metadata`.
    metadata = event.metadata or {}
    properties = metadata.get("PropertiesArray") or []
    partition = metadata.get("PartitionContext") or metadata.get("TriggerPartitionContext") or {}
    return Delivery(
        event.get_body(),
        f"{hub}-{partition.get('PartitionId', '')}-{event.sequence_number}",
        ({PARTITION_KEY: event.partition_key} if event.partition_key else {})
        | _headers(properties[index] if index < len(properties) else None),
        attempt,
        (hub, event.partition_key) if event.partition_key else None,
        sent_at=event.enqueued_time,
        may_be_redelivered=True,  # After a crash, even the host's count starts again.
    )


def _headers(properties: Mapping[str, Any] | None) -> dict[str, str]:
    headers = {name: as_text(value) for name, value in (properties or {}).items()}
    if "Diagnostic-Id" in headers:
        headers.setdefault("traceparent", headers["Diagnostic-Id"])
    return headers


def _attempt(context: Any) -> int:
    return (getattr(getattr(context, "retry_context", None), "retry_count", 0) or 0) + 1


def _register(
    functions: func.FunctionApp, name: str, trigger: Any, run: Callable[..., Any], retries: int = 0
) -> None:
    run.__name__ = re.sub(r"\W", "_", name, flags=re.ASCII)
    builder = trigger(run)
    if retries:
        functions.retry(
            strategy="exponential_backoff",
            max_retry_count=str(retries),
            minimum_interval="00:00:01",
            maximum_interval="00:01:00",
        )(builder)


@functools.cache
def _host(app: App) -> Host:
    return Host(app, timeout=_CONSUMPTION_PLAN_TIMEOUT)
