"""The runner on real servers, beside FastStream and a bare client loop."""

import asyncio
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from eventsource_fn import App, Publisher
from eventsource_fn.worker.options import Options
from eventsource_fn.worker.runner import Runner
from tests.support import servers
from tests.support.kafka_mock import KafkaMock

from .contest import medians, result_of, row, start
from .contestants.ours import Order

# How many events, and the targets beside FastStream and beside the bare loop.
WORKS = {"redis": (20_000, 18, 0.4), "rabbitmq": (8_000, 1.8, 0.75), "kafka": (20_000, 5, 0.3)}
PACED_EVENTS, PACE = 200, 0.01
MOST_MB = 150


@contextmanager
def serving(kind):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if kind == "rabbitmq":
            server = servers.RabbitMQ(folder, servers.make_certificates(folder))
        else:
            server = KafkaMock() if kind == "kafka" else servers.Redis(folder)
        with server:
            yield server.url


async def prepare(url, prefix, count):
    if url.startswith("amqp"):  # The group's queue must be there first.
        await Runner(App("bench"), Options(broker=url, prefix=prefix, drain=True)).run()
    if url.startswith("kafka"):  # The mock keeps only the last 5 MiB or so of a partition.
        url += "?compression=gzip"
    async with Publisher(url, prefix=prefix) as publisher:
        await publisher.publish(*map(Order.numbered, range(count)))


async def pace(url, prefix):
    async with Publisher(url, prefix=prefix) as publisher:
        for number in range(1, PACED_EVENTS):
            await publisher.publish(Order.numbered(number))
            await asyncio.sleep(PACE)


def compete(kind, url, who, count, style="async"):
    prefix = f"b{uuid.uuid4().hex[:8]}"
    asyncio.run(prepare(url, prefix, 1 if style == "paced" else count))
    if who == "ours":
        command = ["eventsource_fn", "run-local", "benchmarks.contestants.ours_worker"]
        command += ["--broker", url, "--prefix", prefix, "--quiet"]
        command += ["--group", prefix] * (kind == "kafka")  # A dead member would hold up a join.
    else:
        command = [f"benchmarks.contestants.{who}", kind, url, prefix]
    process = start(*command, STYLE=style, COUNT=count)
    if style == "paced":
        next(text for text in process.stdout if text == "started\n")
        asyncio.run(pace(url, prefix))
    result = result_of(process, count)
    return result | {"rate": count / result["seconds"]}


def run(kind, rounds):
    count, fast_target, bare_target = WORKS[kind]
    with serving(kind) as url:
        found = medians(
            rounds,
            ours=lambda: compete(kind, url, "ours", count),
            faststream=lambda: compete(kind, url, "faststream_worker", count),
            bare=lambda: compete(kind, url, "bare", count),
            three=lambda: compete(kind, url, "ours", count, "three"),
            failing=lambda: compete(kind, url, "ours", count, "failing"),
            backlog=lambda: compete(kind, url, "ours", count * 10),
            paced=lambda: compete(kind, url, "ours", PACED_EVENTS, "paced"),
            paced_bare=lambda: compete(kind, url, "bare", PACED_EVENTS, "paced"),
        )

    def rates(work, name, peer, label, target=None):
        rate, theirs = found[name]["rate"], found[peer]["rate"]
        row(work, f"{rate:,.0f}/s", f"{label} {theirs:,.0f}/s", rate / theirs, target)

    rates(f"{count:,} events", "ours", "faststream", "FastStream", fast_target)
    rates(f"{count:,} events", "ours", "bare", "bare loop", bare_target)
    rates("three handlers per event", "three", "ours", "one handler")
    rates("5 % fail once, and wait 1 s", "failing", "ours", "none fails")
    rates(f"backlog of {count * 10:,}", "backlog", "ours", f"of {count:,}:", 0.8)
    peak = found["backlog"]["peak_mb"]
    row(
        "peak memory under that backlog", f"{peak:.0f} MB", f"limit {MOST_MB} MB", MOST_MB / peak, 1
    )
    ours, bare = (found[name]["latency_ms"] for name in ("paced", "paced_bare"))
    row("publish to handler, idle", f"{ours:.2f} ms", f"bare loop {bare:.2f} ms", bare / ours)
