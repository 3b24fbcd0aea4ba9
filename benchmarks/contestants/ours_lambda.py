import os
import time

from eventsource_fn import App, Context
from eventsource_fn.runtimes.aws import lambda_handler

from .ours import Billed, Order

seen = []


def plain(event: Order):
    seen.append(event.quantity)


def waits(event: Order):
    time.sleep(0.005)
    seen.append(event.quantity)


async def coroutine(event: Order):
    seen.append(event.quantity)


def real(event: Order, ctx: Context):
    ctx.emit(Billed(order_id=event.order_id, total=event.total))
    seen.append(event.quantity)


app = App("bench")
function = {"plain": plain, "waits": waits, "async": coroutine, "real": real}[os.environ["STYLE"]]
app.handler(function, dedupe=function is real)
handler = lambda_handler(app)
