"""A worker of version 0.1, taken from this repository's history, in one group with today's."""

import subprocess

import pytest

from tests.support import ROOT, missing, until
from tests.support.orders import body, order, shaky_app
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
