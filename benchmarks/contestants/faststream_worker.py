"""A handler per event, with no logging and large fetches."""

import asyncio
import sys

from .model import Order
from .tally import handled

kind, url, prefix = sys.argv[1:]

if kind == "redis":
    from faststream.redis import RedisBroker, StreamSub

    broker = RedisBroker(url, logger=None)
    stream = StreamSub(f"{prefix}:stream", group="bench", consumer="one", max_records=1000)

    async def payload(message):
        return message.raw_message["data"][b"payload"]

    async def prepare():
        await (await broker.connect()).xgroup_create(stream.name, "bench", id="0")

    @broker.subscriber(stream=stream, decoder=payload)
    async def handle(body: bytes):
        handled(Order.model_validate_json(body))

else:
    if kind == "rabbitmq":
        from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

        broker = RabbitBroker(url, logger=None, default_channel=Channel(prefetch_count=256))
        subscriber = broker.subscriber(RabbitQueue(f"{prefix}.bench", declare=False))
    else:
        from faststream.kafka import KafkaBroker

        # Its default, which commits on a timer whatever the handler does, is its fastest.
        broker = KafkaBroker(url.removeprefix("kafka://"), logger=None)
        subscriber = broker.subscriber(
            f"{prefix}.stream", group_id=prefix, auto_offset_reset="earliest"
        )

    prepare = broker.connect

    @subscriber
    async def handle(event: Order):
        handled(event)


async def main():
    await prepare()
    await broker.start()
    await asyncio.Future()


asyncio.run(main())
