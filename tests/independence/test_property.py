"""The rule itself: whatever one handler does, another starts no later than it would without it."""

import asyncio
import math
import random
import time
from dataclasses import dataclass

import pytest

from eventsource_fn import PermanentError, RetryLater
from tests.support.independence import (
    BROKERS,
    HANGS,
    MADE_ORDERED,
    Ping,
    Spy,
    at_most,
    emulated,
    ids,
    orders,
    pings,
    send,
    working,
)
from tests.support.orders import Order
from tests.support.virtual import run_on_a_virtual_clock

JITTER = 0.1  # An emulation is polled every 0.05 s.
STYLES = ("async", "plain", "batch", "plain batch")
TROUBLES = (
    {"takes": 0.5},
    {"takes": 5},
    {"takes": HANGS},
    {"takes": HANGS, "timeout": 0.2},
    {"is_down": True},
    {"error": ValueError},
    {"error": PermanentError},
    {"error": lambda: RetryLater(1), "takes": 0.1},
    {"rate": "2/s"},
    {"concurrency": 1, "takes": 0.3},
    {"batch": 500, "batch_wait": 10},
)


@dataclass
class Scenario:
    kind: str
    concurrency: int
    culprit: dict
    victim: dict
    bursts: list  # of a pause, and the events that arrive after it


def scenario_of(seed, is_keyed):
    dice = random.Random(seed)
    culprit = {"style": dice.choice(STYLES)} | TROUBLES[seed % len(TROUBLES)]
    if dice.random() < 0.5:
        culprit = dice.choice(TROUBLES) | culprit
    if "batch_wait" in culprit:
        culprit["style"] = dice.choice(STYLES[2:])
    victim = {"style": dice.choice(STYLES), "takes": dice.choice([0, 0.01, 0.02])}
    if is_keyed:
        dice.choice([culprit, victim])["lane"] = "apart"
    keys = dice.choice([1, 5, 40]) if is_keyed else 0
    events = orders(70, keys=keys, bad_every=dice.choice([1, 2, 7]))
    for ping in pings(10):
        events.insert(dice.randrange(len(events)), ping)
    bursts = []
    while events:
        size = dice.choice([1, 1, 3, 10, 40])
        bursts.append((dice.uniform(0, 0.6), events[:size]))
        del events[:size]
    kind = dice.choice(BROKERS + MADE_ORDERED)
    return Scenario(kind, dice.choice([2, 8, 32]), culprit, victim, bursts)


async def victims_starts(scenario, has_the_culprit):
    """For each event, the seconds from the start of the run."""
    bus, app = emulated(scenario.kind, concurrency=scenario.concurrency)
    victim = Spy(app, "victim", of=Order | Ping, **scenario.victim)
    culprit = Spy(app, "culprit", **scenario.culprit) if has_the_culprit else None
    events = [event for _, burst in scenario.bursts for event in burst]
    async with working(bus, app):
        began = time.monotonic()
        for pause, burst in scenario.bursts:
            await asyncio.sleep(pause)
            await send(bus, burst)
        await at_most(15, lambda: victim.has_done(events) and (not culprit or culprit.calls))
    return {each: victim.started.get(each, math.inf) - began for each in ids(events)}


@pytest.mark.parametrize("seed", range(3 * len(TROUBLES)))
@pytest.mark.parametrize("is_keyed", [False, True], ids=["unkeyed", "another lane"])
def test_no_handler_makes_another_start_later(seed, is_keyed):
    scenario = scenario_of(seed + is_keyed * 1000, is_keyed)
    alone = run_on_a_virtual_clock(victims_starts(scenario, has_the_culprit=False))
    assert max(alone.values()) < math.inf
    beside = run_on_a_virtual_clock(victims_starts(scenario, has_the_culprit=True))
    delay, event_id = max((beside[each] - alone[each], each) for each in alone)
    assert delay <= JITTER, (event_id, scenario.kind, scenario.culprit, scenario.victim)
