import os
import time

from eventsource_fn import App
from eventsource_fn.runtimes.aws import lambda_handler

from .ours import Order

seen = []


def plain(event: Order):
    seen.append(event.quantity)


def waits(event: Order):
    time.sleep(0.005)
    seen.append(event.quantity)


async def coroutine(event: Order):
    seen.append(event.quantity)


app = App("bench")
app.handler({"plain": plain, "waits": waits, "async": coroutine}[os.environ["STYLE"]])
handler = lambda_handler(app)
