"""Against librdkafka's mock cluster, whose faults these tests control."""

import asyncio
import os
import subprocess
import sys

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from eventsource_fn import App, BrokerError, Context
from eventsource_fn.brokers.kafka.offsets import Offsets
from tests.support import until
from tests.support.buses import Bus
from tests.support.kafka_mock import FIND_COORDINATOR, OFFSET_COMMIT, PRODUCE
from tests.support.orders import Order, body, make_app, order
from tests.support.workers import Workers

UNKNOWN_TOPIC, TOO_LARGE, REBALANCING, NOT_AUTHORIZED, GROUP_NOT_AUTHORIZED = 3, 10, 27, 29, 30


@pytest.fixture
def bus(kafka_mock):
    bus = Bus("kafka", f"{kafka_mock.url}?session_timeout_ms=3000")
    bus.topic, bus.mock = f"{bus.prefix}.stream", kafka_mock
    return bus


async def put(bus, *records, partition=0):
    async with AIOKafkaProducer(bootstrap_servers=bus.mock.address) as producer:
        for record in records:
            await producer.send(bus.topic, partition=partition, **record)


async def committed(bus):
    async with AIOKafkaConsumer(bootstrap_servers=bus.mock.address, group_id="orders") as consumer:
        return await consumer.committed(TopicPartition(bus.topic, 0))


async def test_nothing_is_committed_past_a_failed_record(bus, tmp_path):
    await put(
        bus, *({"key": b"%d" % n, "value": body(f"e-{n}", fails=9 * (n == 1))} for n in range(3))
    )
    with Workers(bus, tmp_path) as workers:
        worker = workers.start("--retry-delay", "60")
        await until(lambda: len(workers.handled()) == 2)
        await until(lambda: committed(bus))
        worker.kill()
    assert await committed(bus) == 1


def test_offsets_with_gaps_are_committed_in_order():
    offsets = Offsets()
    for offset in (3, 7, 20):
        offsets.deliver(offset, None)
    steps = []
    for offset in (7, 3, 20):
        offsets.finish(offset)
        steps.append(offsets.committable)
    assert steps == [None, 8, 21]


async def test_a_second_worker_joins_during_a_slow_handler(bus):
    first, release, runs = App("orders", concurrency=1), asyncio.Event(), []

    @first.handler
    async def slow(event: Order):
        runs.append(event.event_id)
        await release.wait()

    for partition in range(4):
        await put(
            bus, *({"value": body(f"{partition}-{n}")} for n in range(3)), partition=partition
        )
    second = make_app()
    async with bus.worker(first):
        await until(lambda: runs)
        async with bus.worker(second):
            await until(lambda: len(second.handled) == 6)
            release.set()
            await until(lambda: len({*runs, *second.handled}) == 12)
    # What was waiting for a revoked partition was dropped rather than run by both.
    assert not set(runs[1:]) & set(second.handled)
    assert (await bus.run(make_app())).outcomes() == []


async def test_a_failed_commit_is_survived(bus):
    bus.mock.fail_next(OFFSET_COMMIT, REBALANCING, NOT_AUTHORIZED)
    app = make_app()
    await put(bus, {"value": body("e")})
    await bus.run(app)
    assert set(app.handled) == {"e"}
    assert await committed(bus) == 1


async def test_a_backoff_longer_than_the_poll_interval_keeps_the_partition(bus):
    bus.url += "&max_poll_interval_ms=1500"
    waiting = [{"key": b"k", "value": body(f"e-{n}", fails=int(n == 0))} for n in range(3000)]
    await put(bus, *waiting)
    app = make_app(retry_delay=4)
    runner = bus.runner(app, None, drain=True)
    fetch, fetched = runner.consumer.fetch, []

    async def counting(limit):
        deliveries = await fetch(limit)
        if not app.handled:
            fetched.extend(deliveries)
        return deliveries

    runner.consumer.fetch = counting
    await runner.run()
    assert app.runs[:3] == [("e-0", 1), ("e-0", 2), ("e-1", 1)]
    assert app.handled == [f"e-{n}" for n in range(3000)]
    assert len(fetched) <= 1500


async def test_no_commit_while_the_dead_letter_is_not_delivered(bus, caplog):
    await put(bus, {"value": body("e", permanent=True)})
    bus.mock.fail_next(PRODUCE, *[NOT_AUTHORIZED] * 100)
    async with bus.worker(make_app(), grace=0) as log:
        await until(lambda: caplog.text.count("was not written") == 2)
    assert log.verdicts == []
    assert not await committed(bus)


async def test_a_dead_letter_that_is_too_large_is_sent_with_fewer_details(bus):
    await put(bus, {"value": body("e", permanent=True)})
    bus.mock.fail_next(PRODUCE, TOO_LARGE, TOO_LARGE)
    await bus.run(make_app())
    (letter,) = await bus.dead_letters()
    assert (letter.body, letter.error_type) == (body("e", permanent=True), "PermanentError")
    assert letter.failures == ()


async def test_odd_records_block_nothing(bus):
    app, seen = App("orders"), []

    @app.handler
    async def note(event: Order, ctx: Context):
        seen.append((event.event_id, ctx.headers))

    odd = [("empty", None), ("twice", b"first"), ("twice", b"second"), ("bytes", b"\xff")]
    await put(bus, {"key": b"gone"}, {"value": b'{"event_type": "Order"}', "headers": odd})
    log = await bus.run(app)
    assert log.outcomes() == ["skipped", "acked"]
    assert seen == [(f"{bus.topic}-0-1", {"empty": "", "twice": "first", "bytes": "\\xff"})]
    assert await committed(bus) == 2


@pytest.mark.parametrize("suffix", ["", ".dlq"])
async def test_a_missing_topic_is_an_error_at_the_start(bus, suffix):
    bus.mock.call("topic_set_error", bus.topic + suffix, UNKNOWN_TOPIC)
    with pytest.raises(BrokerError, match=f"the topic {bus.topic}{suffix} does not exist"):
        await bus.run(make_app())


async def test_an_outage_is_one_log_line(bus, caplog):
    app = make_app()
    async with bus.worker(app, order("before")):
        await until(lambda: app.handled)
        bus.mock.call("broker_set_down", 1)
        await until(lambda: "trying again" in caplog.text)
        await asyncio.sleep(1)
        bus.mock.call("broker_set_up", 1)
        await bus.publish(order("after"))
        await until(lambda: "after" in app.handled)
    assert caplog.text.count("trying again until it works") == 1


UNPACKABLE = """
import asyncio, sys
from aiokafka import AIOKafkaProducer
class Latin1(str):
    def encode(self, *_): return b"caf\\xe9"
async def main():
    async with AIOKafkaProducer(bootstrap_servers=sys.argv[1]) as producer:
        headers = [(Latin1("cafe"), b"")]
        await producer.send(sys.argv[2], b"{}", partition=int(sys.argv[3]), headers=headers)
asyncio.run(main())
"""


@pytest.mark.parametrize("bad", [0, 3])
async def test_a_record_that_cannot_be_unpacked_costs_no_other_partition_a_record(bus, caplog, bad):
    for partition in {0, 1, 2, 3} - {bad}:
        await put(
            bus, *({"value": body(f"{partition}-{n}")} for n in range(10)), partition=partition
        )
    command = [sys.executable, "-c", UNPACKABLE, bus.mock.address, bus.topic, str(bad)]
    subprocess.run(command, env=os.environ | {"AIOKAFKA_NO_EXTENSIONS": "1"}, check=True)
    app = make_app()
    async with bus.worker(app):
        await until(lambda: len(app.handled) == 30 and f"partition {bad} of" in caplog.text)


async def test_a_group_that_is_not_allowed_is_an_error_at_the_start(bus):
    bus.mock.fail_next(FIND_COORDINATOR, *[GROUP_NOT_AUTHORIZED] * 100)
    with pytest.raises(BrokerError, match="cannot use the group orders"):
        await bus.run(make_app())
