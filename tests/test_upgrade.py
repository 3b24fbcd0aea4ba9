"""Workers of earlier releases, taken from this repository's history, in one group with today's."""

import asyncio
import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import redis

from tests.support import ROOT, missing, until
from tests.support.command import cli, records
from tests.support.orders import body
from tests.support.producers import cloudevent, event_grid, eventbridge, pubsub, sns
from tests.support.workers import Workers

RELEASES = {"0.1": "490d64b", "0.2": "ca58cfd"}

pytestmark = pytest.mark.slow

both_releases = pytest.mark.parametrize("old_release", RELEASES, indirect=True)
everywhere = pytest.mark.parametrize("bus", ["redis", "rabbitmq", "kafka", "sqs"], indirect=True)
where_progress_travels = pytest.mark.parametrize("bus", ["redis", "rabbitmq"], indirect=True)


@pytest.fixture(scope="module")
def old_release(request, tmp_path_factory):
    """Its folder, with today's test app in it. It is 0.2 unless it is parametrized."""
    commit = RELEASES[getattr(request, "param", "0.2")]
    done = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if done.returncode:
        missing("the repository's history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], cwd=folder, input=done.stdout, check=True)
    shutil.copy(ROOT / "tests/support/crash_app.py", folder / "tests/support")
    where = [sys.executable, "-c", "import eventsource_fn; print(eventsource_fn.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(folder))
    return folder


class Group(Workers):
    """Its workers have two handlers: `charge`, which may fail, and `email`, which never does."""

    def __init__(self, bus, folder):
        super().__init__(bus, folder, EMAILS=str(folder / "emails"))

    def emails(self):
        return Counter((self.folder / "emails").read_text().split())

    async def join(self, root, *flags, charge=""):
        self.env["CHARGE"] = charge
        worker = self.start(*flags, root=root)
        await until(lambda: "consuming" in worker.log.read_text() or worker.poll() is not None)
        return worker

    async def leave(self, worker):
        worker.terminate()
        assert await self.finish(worker) == 0, worker.log.read_text()[-3000:]

    async def drain(self, root, charge=""):
        worker = await self.join(root, "--drain", charge=charge)
        assert await self.finish(worker) == 0, worker.log.read_text()[-3000:]


@pytest.fixture
def group(bus, tmp_path):
    with Group(bus, tmp_path) as group:
        yield group


def names(count):
    return {f"e-{n}" for n in range(count)}


@both_releases
@everywhere
async def test_an_old_and_a_new_worker_share_a_group(bus, old_release, group):
    fails = {f"e-{n}": 99 if n % 100 == 7 else n % 3 for n in range(400)}
    roots = old_release, ROOT  # The old one declares the queues.
    pair = [await group.join(root, "--concurrency", "2") for root in roots]
    await bus.publish(*(body(name, fails=count) for name, count in fails.items()))
    await until(lambda: all(group.handled(each) for each in pair))
    for worker, root in zip(pair, roots, strict=True):  # a rolling restart
        await group.leave(worker)
        await group.join(root, "--concurrency", "2")
    await until(lambda: len(set(group.handled())) > 200)
    for worker in group.processes[2:]:
        await group.leave(worker)
    await group.drain(ROOT)
    assert set(group.handled()) == {name for name, count in fails.items() if count < 99}
    assert group.emails().keys() == fails.keys()
    letters = await bus.dead_letters()
    assert {letter.event_id for letter in letters} == {"e-7", "e-107", "e-207", "e-307"}
    assert {letter.handlers for letter in letters} == {("charge",)}


@pytest.mark.parametrize(
    ("old_release", "bus", "charge"),
    [
        *(("0.1", bus, "down") for bus in ("redis", "rabbitmq")),
        *(("0.2", bus, "down") for bus in ("redis", "rabbitmq", "kafka", "sqs")),
        *(("0.2", bus, "hung") for bus in ("redis", "rabbitmq", "kafka", "sqs")),
    ],
    indirect=["old_release", "bus"],
)
async def test_an_old_worker_finishes_what_a_new_one_left_partly_done(
    bus, old_release, group, charge
):
    # Behind a hung handler, most of these go back to a source that keeps progress.
    count = 300 if charge == "hung" else 20
    worker = await group.join(ROOT, "--grace", "0.1", charge=charge)
    await bus.publish(*map(body, names(count)))
    await until(lambda: len(group.emails()) == count)
    await asyncio.sleep(2)
    if bus.kind == "redis":
        with redis.Redis.from_url(bus.url) as client:
            sent_back = f"{bus.prefix}:stream", "orders", "-", "+", 1, "waiting-retries"
            await until(lambda: client.xpending_range(*sent_back))
    await group.leave(worker)
    await group.drain(old_release)
    assert set(group.handled()) == names(count)
    assert await bus.dead_letters() == []


@everywhere
async def test_a_new_worker_finishes_the_retries_that_an_old_one_left(bus, old_release, group):
    worker = await group.join(old_release, "--retry-delay", "4", "--outage-limit", "0")
    await bus.publish(*(body(name, fails=1) for name in names(5)))
    await until(lambda: len(group.emails()) == 5)
    await group.leave(worker)
    assert group.handled() == []
    await group.drain(ROOT)
    assert sorted(group.handled()) == sorted(names(5))


@where_progress_travels
@pytest.mark.parametrize("charge", ["busy", "down"])
async def test_a_new_worker_skips_what_an_old_one_recorded_as_succeeded(
    bus, old_release, group, charge
):
    worker = await group.join(old_release, charge=charge)
    await bus.publish(*map(body, names(20)))
    await until(lambda: len(group.emails()) == 20)
    await asyncio.sleep(3)  # Only a postponed message has a record, and one that is retried none.
    await group.leave(worker)
    before = group.emails()
    await group.drain(ROOT)
    assert sorted(group.handled()) == sorted(names(20))
    assert group.emails() == before


@everywhere
@pytest.mark.parametrize("writer", ["old", "new"])
async def test_each_release_lists_and_replays_the_others_letters(bus, old_release, group, writer):
    writes, reads = (old_release, ROOT) if writer == "old" else (ROOT, old_release)
    await group.drain(writes)  # It declares the queues.
    await bus.publish(body("e-1", fails=99))
    await group.drain(writes)
    place = *bus.flags, "--group", "orders"
    letter, _ = records(cli("dlq", "list", "--json", *place, cwd=reads))
    assert (letter["event_id"], letter["attempts"]) == ("e-1", 4)
    assert [each["handler"] for each in letter["failures"]] == ["charge"]
    assert cli("dlq", "replay", "e-1", *place, cwd=reads).out == "replayed 1 dead letter\n"
    await group.drain(reads, charge="mended")
    assert group.handled() == ["e-1"]
    assert await bus.dead_letters() == []


PRINT_IDS = """
import json, sys
from eventsource_fn import App, Context, Event
from eventsource_fn.runtimes.aws import lambda_handler
from eventsource_fn.testing import sqs_event

class Placed(Event):
    n: int

class Grid(Event):
    data: dict

for body, options in json.load(sys.stdin):
    app = App("orders", **options, default_event=Placed)

    @app.handler
    def show(event: Placed | Grid, ctx: Context):
        print(event.event_type, event.event_id, ctx.idempotency_key)

    lambda_handler(app)(sqs_event(body), None)
"""


@both_releases
def test_what_the_old_release_read_right_keeps_its_id_and_its_keys(old_release):
    typed = {"event_type": "Placed", "n": 1}
    bodies = [
        {"n": 1},
        typed,
        typed | {"event_id": "own"},
        {"eventType": "Placed", "eventId": 7, "n": 1},
    ]
    wrappers = [lambda it: it, sns, eventbridge, pubsub, lambda it: cloudevent(data=it)]
    cases = [(a(b(body)), {}) for a in wrappers for b in wrappers for body in bodies]
    cases += [(each({"n": 1, "ref": 9}), {"id_field": "ref"}) for each in wrappers]
    cases += [({"n": 1, "event_id": "own"}, {}), (event_grid({"n": 1}, "Grid"), {})]
    old, new = (
        subprocess.check_output(
            [sys.executable, "-c", PRINT_IDS], cwd=root, input=json.dumps(cases), text=True
        )
        for root in (old_release, ROOT)
    )
    assert old == new
    assert len(new.splitlines()) == len(cases)
