"""An order pipeline, with no platform code. `make demo` runs it on orders.jsonl."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

from eventsource_fn import App, Context, Event, PermanentError, Tick

log = logging.getLogger("orders")


class OrderEvent(Event):
    order_id: str

    @property
    def ordering_key(self) -> str:
        return self.order_id


class OrderPlaced(OrderEvent):
    sku: str
    total: Decimal
    card: str


class OrderPaid(OrderEvent, tag="order.paid"):
    total: Decimal


class Shop:
    """Stands in for the warehouse and the payment gateway, with their test SKUs and cards."""

    def __init__(self) -> None:
        self.reservations: dict[str, str] = {}
        self.charges: dict[str, Decimal] = {}
        self.shipments: set[str] = set()

    async def reserve(self, order_id: str, sku: str) -> None:
        if sku == "DISCONTINUED":
            raise PermanentError(f"no stock of {sku}")
        self.reservations[order_id] = sku

    def charge(self, card: str, amount: Decimal, key: str, attempt: int) -> None:
        if card == "tok_stolen":
            raise PermanentError("card refused")
        if card == "tok_bank_down" or (card == "tok_flaky" and attempt == 1):
            raise ConnectionError("the bank did not answer")
        self.charges[key] = amount


@asynccontextmanager
async def lifespan() -> AsyncIterator[Shop]:
    yield Shop()  # A real app opens its connections here.


app = App("orders", lifespan=lifespan)


@app.handler
async def reserve_stock(event: OrderPlaced, ctx: Context) -> None:
    await ctx.state.reserve(event.order_id, event.sku)


@app.handler(timeout=10, emits=OrderPaid)  # A plain function runs in a thread.
def charge_card(event: OrderPlaced, ctx: Context) -> None:
    # A retry or a crash can run this again; the key keeps the card from being charged twice.
    ctx.state.charge(event.card, event.total, ctx.idempotency_key, ctx.attempt)
    ctx.emit(OrderPaid(order_id=event.order_id, total=event.total))


@app.handler
async def ship(event: OrderPaid, ctx: Context) -> None:
    ctx.state.shipments.add(event.order_id)


@app.schedule("30 3 * * *", timezone="Europe/Berlin")
async def release_stock(tick: Tick, ctx: Context) -> None:
    shop: Shop = ctx.state
    stale = shop.reservations.keys() - shop.shipments
    for order_id in stale:
        del shop.reservations[order_id]
    log.info("released %d reservations for %s", len(stale), tick.scheduled_at.date())
