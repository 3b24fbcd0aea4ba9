"""An emulation gives the same outcomes and dead-letter fields as its broker."""

import re

import pytest

from tests.support.orders import body, make_app

BODIES = [
    body("fine", key="a"),
    body("once", key="b", fails=1),
    body("always", key="c", fails=9),
    body("both", key="d", fails=9, both=True),
    body("permanent", key="e", permanent=True),
    body("wrong", fails=[]),
    b'{"event_type": "Other", "event_id": "other"}',
]
# Times, positions and SQS's queue names differ from run to run.
VARYING = re.compile("timestamp|retry-at|original_(message_id|offset|partition)|dlq_original_queue")


async def observe(bus):
    log = await bus.run(make_app(), *BODIES)
    outcomes = sorted((v.event_id, v.attempt, v.outcome, v.delay) for v in log.verdicts)
    letters = [
        (
            letter.body,
            {
                k: "" if VARYING.search(k) else v.replace(bus.prefix, "")
                for k, v in letter.headers.items()
            },
        )
        for letter in await bus.dead_letters()
    ]
    return outcomes, letters


@pytest.mark.parametrize("kind", ["redis", "rabbitmq", "kafka", "sqs", "pubsub"])
async def test_parity(make_bus, kind):
    outcomes, letters = await observe(make_bus(f"emulated-{kind}"))
    assert len(letters) >= 4
    assert (outcomes, letters) == await observe(make_bus(kind))
