"""A worker of version 0.1, taken from this repository's history, in one group with today's."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, missing, until
from tests.support.orders import body, order, shaky_app
from tests.support.producers import cloudevent, event_grid, eventbridge, pubsub, sns
from tests.support.workers import Workers

RELEASE_0_1 = "490d64b"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    done = subprocess.run(["git", "archive", RELEASE_0_1], cwd=ROOT, capture_output=True)
    if done.returncode:
        missing("the repository's history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], cwd=folder, input=done.stdout, check=True)
    return folder


@pytest.mark.parametrize("bus", ["redis", "rabbitmq", "kafka", "sqs"], indirect=True)
async def test_an_old_and_a_new_worker_share_a_group(bus, old_release, tmp_path):
    fails = {f"e-{n}": 99 if n % 50 == 7 else n % 3 for n in range(200)}
    with Workers(bus, tmp_path) as workers:
        pair = []
        for root in (old_release, ROOT):  # The old one declares the queues.
            pair.append(worker := workers.start("--concurrency", "2", root=root))
            await until(lambda worker=worker: "consuming" in worker.log.read_text())
        await bus.publish(*(body(name, fails=count) for name, count in fails.items()))
        await until(lambda: len(set(workers.handled())) > 100)
        assert all(workers.handled(each) for each in pair)
        for worker in pair:
            worker.terminate()
            assert await workers.finish(worker) == 0
        assert await workers.finish(workers.start("--drain")) == 0
        assert set(workers.handled()) == {name for name, count in fails.items() if count < 99}
    letters = await bus.dead_letters()
    assert {letter.event_id for letter in letters} == {"e-7", "e-57", "e-107", "e-157"}


@pytest.mark.parametrize("bus", ["redis", "rabbitmq"], indirect=True)
async def test_an_old_worker_handles_what_a_new_one_postponed(bus, old_release, tmp_path, muted):
    async with bus.worker(shaky_app(is_down=True), *(order(f"e-{n}") for n in range(20))) as log:
        await until(lambda: "postponed" in log.outcomes())
    with Workers(bus, tmp_path) as workers:
        workers.start(root=old_release)
        await until(lambda: len(set(workers.handled())) == 20)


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
