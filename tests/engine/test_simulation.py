"""Seeded bad days on a virtual clock: failures, outages, postponements, stops and crashes."""

import asyncio
import json
import random
import time
from collections import Counter, defaultdict
from unittest import mock

import pytest

from eventsource_fn import App, Context, Event, PermanentError
from eventsource_fn.brokers.port import (
    Consumer,
    CountsCrashes,
    DeadLetterWriter,
    TellsTypes,
)
from eventsource_fn.concurrency.clock import Clock
from eventsource_fn.delivery.values import DONE
from eventsource_fn.hosts.worker.emulated import EmulatedRunner
from eventsource_fn.hosts.worker.options import Options
from eventsource_fn.hosts.worker.runner import Runner
from eventsource_fn.stores.memory import MemoryStore
from eventsource_fn.testing.bodies import message_of
from tests.support.virtual import virtual

TRAFFIC_SECONDS, PER_SECOND, KEYS = 90, 5, 30


class Step(Event):
    key: str
    nature: str

    @property
    def ordering_key(self):
        return self.key


class Novel(Event):
    """Only some lives of the worker handle it; the others hear that another worker does."""


def id_of(delivery):
    return json.loads(delivery.body)["event_id"]


class Link(Consumer, DeadLetterWriter, CountsCrashes, TellsTypes):
    """One life's connection to the emulation. Once that life has crashed, nothing gets through."""

    def __init__(self, world):
        self.world, self.server, self.is_dead, self.in_hand = world, world.server, False, set()
        for name in ("source", "prefetch", "dlq", "system", "destination"):
            setattr(self, name, getattr(self.server, name))

    async def connect(self): ...
    async def subscribe(self): ...
    async def send(self, messages): ...

    async def is_handled(self, event_type):
        return True

    async def is_drained(self):
        return await self.server.is_drained()

    async def fetch(self, limit):
        await asyncio.sleep(0.05)
        deliveries = [] if self.is_dead else self.server.take(limit)
        for each in deliveries:
            each.crashes = self.world.crashes[id_of(each)]
            each.crashed_alone = id_of(each) in self.world.marked
            self.in_hand.add(id_of(each))
        return deliveries

    def keeps_progress_of(self, verdict):
        return self.server.keeps_progress_of(verdict)

    async def settle(self, verdicts):
        await asyncio.sleep(0.01)
        for verdict in [] if self.is_dead else verdicts:
            name, waiting = id_of(verdict.delivery), self.server._waiting
            assert verdict.outcome not in DONE or self.world.is_done(name), f"{name} is not done"
            await self.server.settle([verdict])
            if verdict.outcome in DONE or self.server._waiting > waiting:
                self.in_hand.discard(name)
                self.world.crashes[name] = verdict.delivery.crashes

    async def dead_letter(self, delivery, cause):
        if self.world.random.random() < 0.2:
            raise ConnectionError("the DLQ is away")
        if not self.is_dead:
            self.world.dead[cause.event_id] = cause.error_type

    async def mark_alone(self, delivery, is_alone):
        if not self.is_dead:
            (self.world.marked.add if is_alone else self.world.marked.discard)(id_of(delivery))
            self.world.is_alone = is_alone

    async def close(self):
        if not self.is_dead:
            self.is_dead = True
            self.world.marked -= self.world.marked - self.world.killers
            await self.server.close()


class World:
    def __init__(self, kind, seed):
        self.random = random.Random(f"{kind}{seed}")
        self.is_ordered = kind.endswith("ordered")
        self.options = Options(broker=kind.removesuffix("-ordered"), outage_limit=900, grace=0.05)
        self.server = EmulatedRunner(App("orders", ordered=self.is_ordered), self.options).emulation
        self.server.clock = Clock()
        self.events, self.dead, self.marked, self.killers = {}, {}, set(), set()
        self.crashes, self.succeeded, self.firsts = Counter(), defaultdict(set), defaultdict(list)
        self.store, self.is_alone, self.happened = MemoryStore(), False, Counter()
        self.began = time.monotonic()
        self.outages = [(at := self.random.uniform(a, a + 10), at + 12) for a in (5, 55)]

    @property
    def age(self):
        return time.monotonic() - self.began

    def is_done(self, name):
        handlers = {"store", "audit"} if isinstance(self.events[name], Step) else {"greet"}
        return name in self.dead or self.succeeded[name] == handlers

    async def traffic(self):
        natures = ["good"] * 90 + ["flaky"] * 5 + ["bad", "bad", "permanent"]
        killer = self.random.randrange(TRAFFIC_SECONDS * PER_SECOND)
        for n in range(TRAFFIC_SECONDS * PER_SECOND):
            nature = "killer" if n == killer else self.random.choice(natures)
            event = Step(event_id=str(n), key=str(n % KEYS), nature=nature)
            if nature == "killer":
                self.killers.add(str(n))
            elif self.server.source.shared and self.random.random() < 0.03:
                event = Novel(event_id=str(n))
            self.events[str(n)] = event
            await self.server.send([message_of(event)])
            await asyncio.sleep(1 / PER_SECOND)

    def make_app(self, link, crash):
        app = App("orders", concurrency=4, ordered=self.is_ordered)

        @app.handler
        async def store(event: Step, ctx: Context):
            await asyncio.sleep(self.random.uniform(0, 0.05))
            if event.nature == "killer":
                crash()
            if any(start < self.age < end for start, end in self.outages):
                raise ConnectionError
            if event.nature == "permanent":
                raise PermanentError
            assert event.nature != "bad" and (event.nature, ctx.attempt) != ("flaky", 1)
            if not link.is_dead and "store" not in self.succeeded[event.event_id]:
                self.succeeded[event.event_id].add("store")
                self.firsts[event.key].append(int(event.event_id))

        @app.handler(dedupe=True)
        async def audit(event: Step):
            await asyncio.sleep(0.01)
            self.succeeded[event.event_id].add("audit")

        async def greet(event: Novel):
            self.succeeded[event.event_id].add("greet")

        if self.random.random() < 0.5:
            app.handler(greet)
        return app

    async def live(self):
        """One life of the worker, which ends with a stop or a crash."""
        link = Link(self)
        died = asyncio.Event()

        def crash():
            if not link.is_dead:
                link.is_dead = True
                self.crashes.update(link.in_hand)
                self.happened["crashes"] += 1
                died.set()

        with mock.patch.object(Runner, "_open_store", lambda _: self.store):
            runner = Runner(self.make_app(link, crash), self.options, consumer=link)
        running, self.is_alone = asyncio.create_task(runner.run()), False
        waits = [running, waiting := asyncio.create_task(died.wait())]
        await asyncio.wait(waits, timeout=self.random.uniform(2, 15), return_when="FIRST_COMPLETED")
        # A kill while a message runs alone is, by the contract, that message's doing.
        if self.random.random() < 0.4 and not self.is_alone:
            crash()
        waiting.cancel()
        runner.stop()
        await running
        if died.is_set():
            await self.server.close()
        self.happened["lives"] += 1


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["redis", "rabbitmq", "kafka", "sqs", "redis-ordered"])
@virtual
async def test_a_bad_day_loses_nothing_and_dead_letters_no_good_event(kind, seed, caplog):
    caplog.set_level("CRITICAL", "eventsource_fn.handlers")
    caplog.handler.setLevel("ERROR")
    world = World(kind, seed)
    traffic = asyncio.create_task(world.traffic())
    while not (traffic.done() and await world.server.is_drained()):
        await world.live()
    assert all(map(world.is_done, world.events))
    doomed = {"bad": "AssertionError", "permanent": "PermanentError", "killer": "ProcessCrashError"}
    natures = {name: getattr(event, "nature", "good") for name, event in world.events.items()}
    assert world.dead.keys() == {name for name, nature in natures.items() if nature in doomed}
    assert [world.dead[name] for name in world.killers] == ["ProcessCrashError"]
    if world.server.source.ordered:
        assert all(numbers == sorted(numbers) for numbers in world.firsts.values())
    assert world.happened["crashes"] >= 3
    assert "store is down" in caplog.text
