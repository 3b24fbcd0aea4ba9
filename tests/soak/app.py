"""The soak's app. Each success of each handler is a line in the file that $LEDGER names."""

import asyncio
import os
import time

from eventsource_fn import App, Context, Event, PermanentError

if os.environ.get("KAFKA_MOCK"):
    from tests.support.kafka_mock import let_followers_sync_first

    let_followers_sync_first()


class Step(Event):
    key: str
    nature: str

    @property
    def ordering_key(self):
        return self.key


class Novel(Event):
    """Only some workers handle it, as in a rolling deploy."""


app = App("soak")
ledger = os.open(os.environ["LEDGER"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
outage = {"looked_at": 0.0, "is_on": False}


def is_down():
    if time.monotonic() > outage["looked_at"] + 0.05:
        outage.update(looked_at=time.monotonic(), is_on=os.path.exists(os.environ["OUTAGE"]))
    return outage["is_on"]


@app.handler
async def store(event: Step, ctx: Context):
    await asyncio.sleep(0.005)
    if event.nature == "killer":
        os._exit(70)
    if is_down():
        raise ConnectionError("the database is away")
    if event.nature == "permanent":
        raise PermanentError("refused")
    if event.nature == "bad" or (event.nature == "flaky" and ctx.attempt == 1):
        raise ValueError("no funds")
    os.write(ledger, f"store {event.event_id}\n".encode())


@app.handler
async def audit(event: Step):
    os.write(ledger, f"audit {event.event_id}\n".encode())


if os.environ.get("IS_NEW"):

    @app.handler
    async def greet(event: Novel):
        os.write(ledger, f"greet {event.event_id}\n".encode())
