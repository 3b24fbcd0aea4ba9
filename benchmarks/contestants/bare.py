"""The client library alone: fetch, decode, call, and acknowledge in batches."""

import asyncio
import sys

import msgspec

from .ours import Order
from .tally import handled

decode = msgspec.json.Decoder(Order).decode


async def on_redis(url, prefix):
    from redis.asyncio import Redis

    client, stream = Redis.from_url(url, protocol=2), f"{prefix}:stream"
    await client.xgroup_create(stream, "bench", id="0")
    while True:
        for _, entries in await client.xreadgroup("bench", "one", {stream: ">"}, 1000, 1000):
            for _, fields in entries:
                handled(decode(fields[b"payload"]))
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


kind, *place = sys.argv[1:]
asyncio.run({"redis": on_redis, "rabbitmq": on_rabbitmq, "kafka": on_kafka}[kind](*place))
