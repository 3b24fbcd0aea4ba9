import asyncio
import os
import time
from typing import Annotated

from eventsource_fn import App, Context, Depends

from .ours import Billed, Order
from .tally import STYLE, handled

if os.environ.get("LOOP") == "uvloop":
    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

app = App("bench")
app.ignore("Billed")

if STYLE == "real":
    from . import model

    @app.handler
    async def bill(event: model.Order, db: Annotated[dict, Depends(model.database)], ctx: Context):
        ctx.emit(model.Billed(order_id=event.order_id, total=event.total))
        handled(event)

elif STYLE == "emit":

    @app.handler
    async def emit(event: Order, ctx: Context):
        ctx.emit(Billed(order_id=event.order_id, total=event.total))
        handled(event)

elif STYLE == "batch":

    @app.handler(batch=250)
    async def many(events: list[Order]):
        for event in events:
            handled(event)

elif STYLE == "failing":

    @app.handler
    async def flaky(event: Order, ctx: Context):
        if ctx.attempt == 1 and event.quantity % 20 == 1:
            raise ValueError("once")
        handled(event)

elif STYLE == "computes":
    times = os.open(os.environ["TIMES"], os.O_WRONLY | os.O_APPEND)

    @app.handler
    def compute(event: Order):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            sum(range(500))
        os.write(times, b"%f\n" % time.time())

else:

    @app.handler(dedupe=STYLE == "dedupe")
    async def handle(event: Order):
        handled(event)


if STYLE == "three":
    for name in ("audit", "bill"):

        @app.handler(name=name)
        async def other(event: Order):
            pass
