"""FastStream at its fastest: with no logging, and large fetches."""

import asyncio
import sys

from faststream import Depends

from .model import Billed, Order, database
from .tally import STYLE, handled

kind, url, prefix, emits_to = sys.argv[1:]
is_batch = STYLE == "batch"

if kind == "redis":
    from faststream.redis import RedisBroker, StreamSub

    async def payload(message):
        data = message.raw_message["data"]
        if is_batch:
            return [Order.model_validate_json(each[b"payload"]) for each in data]
        return Order.model_validate_json(data[b"payload"])

    async def prepare():
        await (await broker.connect()).xgroup_create(stream.name, "bench", id="0")

    broker = RedisBroker(url, logger=None)
    stream = StreamSub(
        f"{prefix}:stream", group="bench", consumer="one", max_records=1000, batch=is_batch
    )
    subscriber = broker.subscriber(stream=stream, decoder=payload)
    place = {"stream": f"{emits_to}:stream"}
elif kind == "rabbitmq":
    from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

    broker = RabbitBroker(url, logger=None, default_channel=Channel(prefetch_count=256))
    subscriber = broker.subscriber(RabbitQueue(f"{prefix}.bench", declare=False))
    prepare, place = broker.connect, {"queue": f"{emits_to}.bench", "persist": True}
else:
    from faststream.kafka import KafkaBroker

    # Its default, which commits on a timer whatever the handler does, is its fastest.
    broker = KafkaBroker(url.removeprefix("kafka://"), logger=None, acks="all")
    batching = {"batch": True, "max_records": 1000} if is_batch else {}
    subscriber = broker.subscriber(
        f"{prefix}.stream", group_id=prefix, auto_offset_reset="earliest", **batching
    )
    prepare, place = broker.connect, {"topic": f"{emits_to}.stream"}

if STYLE == "real":
    connection = Depends(database)

    @subscriber
    async def bill(event: Order, db=connection):
        await broker.publish(Billed(order_id=event.order_id, total=event.total), **place)
        handled(event)

elif is_batch:

    @subscriber
    async def many(events: list[Order]):
        for event in events:
            handled(event)

else:

    @subscriber
    async def handle(event: Order):
        handled(event)


async def main():
    await prepare()
    await broker.start()
    await asyncio.Future()


asyncio.run(main())
