import asyncio
import gzip
from datetime import UTC, datetime, timedelta

import aio_pika
import pytest
from faststream.redis import RedisBroker

from eventsource_fn import App, Context
from tests.support.orders import Order
from tests.support.producers import collecting


@pytest.mark.parametrize("bus", ["redis", "rabbitmq", "kafka", "sqs"], indirect=True)
async def test_a_body_with_no_time_has_the_brokers_on_every_attempt(bus):
    app, times = App("orders", retry_delay=1.1), []

    @app.handler
    async def bill(event: Order, ctx: Context):
        times.append(event.occurred_at)
        assert ctx.attempt > 1

    await bus.join()
    before = datetime.now(UTC) - timedelta(seconds=1)
    await bus.publish({"event_type": "Order", "event_id": "e"})
    after = datetime.now(UTC)
    await asyncio.sleep(0.01)
    await bus.run(app)
    first, second = times
    assert before < first == second
    assert first <= after or bus.kind == "rabbitmq"  # It keeps no time of its own.


async def test_rabbitmqs_properties_are_headers(make_bus):
    await (bus := make_bus("rabbitmq")).join()
    sent = datetime(2026, 3, 1, tzinfo=UTC)
    properties = {"type": "Order", "content_encoding": "gzip", "correlation_id": "c"}
    async with await aio_pika.connect(bus.url) as connection:
        exchange = await (await connection.channel()).get_exchange(bus.prefix)
        message = aio_pika.Message(gzip.compress(b'{"key": "k"}'), timestamp=sent, **properties)
        await exchange.publish(message, "any")
    await bus.run(app := collecting(Order, App("orders", type_field="type")))
    assert [(each.key, each.occurred_at) for each in app.seen] == [("k", sent)]
    assert app.contexts[0].headers["correlation_id"] == "c"


async def test_what_faststream_writes_to_redis_is_read_and_replayed(make_bus):
    bus = make_bus("redis")
    async with RedisBroker(bus.url, logger=None) as broker:
        await broker.publish({"key": "é"}, stream=f"{bus.prefix}:stream", headers={"tenant": "t"})
    await bus.run(App("orders"))
    async with bus.dlq() as dlq:
        assert await dlq.replay(all=True)
    await bus.run(app := collecting(Order, App("orders", default_event=Order)))
    assert ([each.key for each in app.seen], app.contexts[0].headers["tenant"]) == (["é"], "t")
