"""The app of the tests that kill workers. It appends what it handles to the file in $HANDLED.

Earlier releases run it too. $CHARGE makes its handler "slow", "hung", "down", "busy" or "mended".
With $EMAILS it has a second handler, which appends to that file.
"""

import asyncio
import os

from eventsource_fn import App, Context, Event
from tests.support.orders import Order

if os.environ.get("KAFKA_MOCK"):
    from tests.support.kafka_mock import let_followers_sync_first

    let_followers_sync_first()

defaults = {} if os.environ.get("AT_DEFAULTS") else {"retry_delay": 0.1, "concurrency": 8}
app = App("orders", **defaults, **({"ordered": True} if os.environ.get("ORDERED") else {}))
handled = os.open(os.environ["HANDLED"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
state = os.environ.get("CHARGE")


@app.handler(dedupe=bool(os.environ.get("EVENTSOURCE_FN_DEDUPE_STORE")))
async def charge(event: Order, ctx: Context):
    await asyncio.sleep({"slow": 1, "hung": 3600}.get(state, 0.02))
    if state == "down":
        raise ConnectionError("the bank is away")
    if state == "busy":
        from eventsource_fn import RetryLater  # Version 0.1 has none.

        raise RetryLater(1)
    if event.event_id == "killer" and ctx.attempt > event.fails:
        os._exit(70)
    if ctx.attempt <= event.fails and state != "mended":
        raise ValueError("no funds")
    os.write(handled, f"{event.event_id} {os.getpid()}\n".encode())


if os.environ.get("EMAILS"):
    emails = os.open(os.environ["EMAILS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @app.handler
    async def email(event: Event):
        os.write(emails, f"{event.event_id}\n".encode())
