"""Drives eventsource-py, in its own environment: upstream.py KIND URL PREFIX GROUP ACTION."""

import asyncio
import json
import sys
import uuid
from decimal import Decimal

import eventsource as upstream

kind, url, prefix, group, action = sys.argv[1:]


@upstream.register_event
class OrderPlaced(upstream.DomainEvent):
    aggregate_type: str = "Order"
    total: Decimal


def make_bus():
    common = {"consumer_group": group, "enable_tracing": False, "max_retries": 0}
    if kind == "redis":
        config = upstream.RedisEventBusConfig(
            url, prefix, block_ms=100, pending_idle_ms=0, **common
        )
        return upstream.RedisEventBus(config)
    if kind == "rabbitmq":
        return upstream.RabbitMQEventBus(upstream.RabbitMQEventBusConfig(url, prefix, **common))
    timing = {"session_timeout_ms": 6000, "heartbeat_interval_ms": 500}
    hosts = url.removeprefix("kafka://").partition("?")[0]
    return upstream.KafkaEventBus(upstream.KafkaEventBusConfig(hosts, prefix, **common, **timing))


async def list_letters(bus):
    # On Kafka it returns only once it has seen more than it was asked for: hence two events.
    return [repr(letter) for letter in await bus.get_dlq_messages(1)]


async def main():
    bus, seen = make_bus(), asyncio.Queue()
    await bus.connect()
    if action == "publish":
        event = OrderPlaced(aggregate_id=uuid.uuid4(), total="19.90", metadata={"note": "café"})
        await bus.publish([event, event])
        result = event.model_dump(mode="json")
    elif action == "connect":
        result = None
    elif action == "list":
        result = await list_letters(bus)
    else:

        async def handle(event):
            seen.put_nowait(event)
            if action == "fail":
                raise ValueError("card declined")

        bus.subscribe(OrderPlaced, handle)
        bus.start_consuming_in_background()
        result = (await asyncio.wait_for(seen.get(), 40)).model_dump(mode="json")
        while action == "fail" and not await list_letters(bus):
            await (bus.recover_pending_messages() if kind == "redis" else asyncio.sleep(0.1))
        await asyncio.sleep(0.2)
    print(json.dumps(result), flush=True)
    await bus.shutdown(1)


asyncio.run(main())
