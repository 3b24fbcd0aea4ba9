"""Entry points for the real servers. Each success is a line in the file that $HANDLED names."""

import asyncio
import json
import os
from contextlib import asynccontextmanager

from eventsource_fn import App, Context, PermanentError, Tick
from eventsource_fn.runtimes.gcp import http_function
from eventsource_fn.runtimes.http import asgi_app
from tests.support.orders import Order


def note(**facts):
    with open(os.environ.get("HANDLED", os.devnull), "a") as file:
        file.write(json.dumps(facts) + "\n")


@asynccontextmanager
async def lifespan():
    note(id="lifespan entered")
    yield asyncio.Barrier(4)
    note(id="lifespan exited")


app = App("orders", lifespan=lifespan)


@app.handler
async def charge(event: Order, ctx: Context):
    if event.permanent:
        raise PermanentError("secret detail")
    if ctx.attempt <= event.fails:
        raise ValueError("secret detail")
    if event.event_id.startswith("meet"):
        await ctx.state.wait()
    note(id=event.event_id, attempt=ctx.attempt, headers=dict(ctx.headers))


@app.handler
def audit(event: Order):
    if event.both:
        raise SystemExit


@app.schedule("30 3 * * *", timezone="Europe/Berlin")
def nightly(tick: Tick):
    note(id=tick.event_id)


main = http_function(app, max_body_bytes=100_000)
asgi = asgi_app(app, max_body_bytes=100_000)
