"""The app of the tests that kill workers. It appends what it handles to the file in $HANDLED."""

import asyncio
import os

from eventsource_fn import App, Context
from tests.support.orders import Order

if os.environ.get("KAFKA_MOCK"):
    from tests.support.kafka_mock import let_followers_sync_first

    let_followers_sync_first()

defaults = {} if os.environ.get("AT_DEFAULTS") else {"retry_delay": 0.1, "concurrency": 8}
app = App("orders", ordered=bool(os.environ.get("ORDERED")), **defaults)
handled = os.open(os.environ["HANDLED"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


@app.handler(dedupe=bool(os.environ.get("EVENTSOURCE_FN_DEDUPE_STORE")))
async def charge(event: Order, ctx: Context):
    await asyncio.sleep(0.02)
    if event.event_id == "killer" and ctx.attempt > event.fails:
        os._exit(70)
    if ctx.attempt <= event.fails:
        raise ValueError("no funds")
    os.write(handled, f"{event.event_id} {os.getpid()}\n".encode())
