"""The client library alone: fetch, decode, call, and acknowledge in batches."""

import asyncio
import sys

import msgspec

from .ours import Billed, Order
from .tally import STYLE, handled

decode = msgspec.json.Decoder(Order).decode


async def on_redis(url, prefix):
    from redis.asyncio import Redis

    async def call(events):
        for event in events:
            handled(event)

    async def emit(events):
        pipeline = client.pipeline(transaction=False)
        for event in events:
            handled(event)
            billed = Billed(order_id=event.order_id, total=event.total)
            pipeline.xadd(f"{emits_to}:stream", {"payload": msgspec.json.encode(billed)})
        await pipeline.execute()

    async def dedupe(events):
        pipeline = client.pipeline(transaction=False)
        for event in events:
            pipeline.set(f"{prefix}:{event.event_id}", "claimed", nx=True, px=30_000)
        for event, is_claimed in zip(events, await pipeline.execute(), strict=True):
            if is_claimed:
                handled(event)
                pipeline.set(f"{prefix}:{event.event_id}", "done", px=86_400_000)
        await pipeline.execute()

    work, size = {"emit": (emit, 250), "dedupe": (dedupe, 250)}.get(STYLE, (call, 1000))
    client, stream = Redis.from_url(url, protocol=2), f"{prefix}:stream"
    await client.xgroup_create(stream, "bench", id="0")
    while True:
        for _, entries in await client.xreadgroup("bench", "one", {stream: ">"}, size, 1000):
            await work([decode(fields[b"payload"]) for _, fields in entries])
            await client.xack(stream, "bench", *(entry_id for entry_id, _ in entries))


async def on_rabbitmq(url, prefix):
    import aio_pika

    async def receive(message):
        handled(decode(message.body))
        if message.delivery_tag % 64 == 0:
            await message.ack(multiple=True)

    connection = await aio_pika.connect(url)
    channel = await connection.channel()
    await channel.set_qos(prefetch_count=256)
    await (await channel.get_queue(f"{prefix}.bench")).consume(receive)
    await asyncio.Future()


async def on_kafka(url, prefix):
    from aiokafka import AIOKafkaConsumer

    async with AIOKafkaConsumer(
        f"{prefix}.stream",
        bootstrap_servers=url.removeprefix("kafka://"),
        group_id=prefix,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        fetch_max_wait_ms=200,  # As ours: the mock holds an empty fetch for the whole wait.
    ) as consumer:
        while True:
            if batches := await consumer.getmany(timeout_ms=1000):
                for records in batches.values():
                    for record in records:
                        handled(decode(record.value))
                await consumer.commit()


kind, *place, emits_to = sys.argv[1:]
asyncio.run({"redis": on_redis, "rabbitmq": on_rabbitmq, "kafka": on_kafka}[kind](*place))
