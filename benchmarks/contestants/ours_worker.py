from eventsource_fn import App, Context

from .ours import Order
from .tally import STYLE, handled

app = App("bench")

if STYLE == "failing":

    @app.handler
    async def flaky(event: Order, ctx: Context):
        if ctx.attempt == 1 and event.quantity % 20 == 1:
            raise ValueError("once")
        handled(event)

else:

    @app.handler
    async def handle(event: Order):
        handled(event)


if STYLE == "three":
    for name in ("audit", "bill"):

        @app.handler(name=name)
        async def other(event: Order):
            pass
