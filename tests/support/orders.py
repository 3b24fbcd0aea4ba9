"""The events and the app that most tests use."""

import json
import time

from eventsource_fn import App, Context, Event, PermanentError


class Order(Event):
    key: str | None = None
    fails: int = 0  # on this many attempts
    permanent: bool = False
    both: bool = False  # the second handler fails too

    @property
    def ordering_key(self):
        return self.key


class Shipped(Event):
    order: str


def order(event_id, **fields):
    return Order(event_id=event_id, **fields)


def body(event_id, **fields):
    return json.dumps({"event_type": "Order", "event_id": event_id, **fields}).encode()


def make_app(name="orders", **options):
    """`app.runs` lists (event id, attempt) for each call; `app.handled`, each success."""
    app = App(name, **{"retry_delay": 0.05} | options)
    app.runs, app.handled, app.is_mended = [], [], False

    @app.handler
    async def charge(event: Order, ctx: Context):
        app.runs.append((event.event_id, ctx.attempt))
        if not app.is_mended:
            if event.permanent:
                raise PermanentError("refused")
            if ctx.attempt <= event.fails:
                raise ValueError("no funds")
        app.handled.append(event.event_id)

    @app.handler
    async def audit(event: Order):
        if event.both and not app.is_mended:
            raise KeyError("no ledger")

    return app


def shaky_app(is_down=False, **options):
    """`store` fails while `app.is_down`. Its sibling `audit` never does."""
    app = App("orders", **options)
    app.is_down, app.tries, app.stored, app.audited = is_down, [], set(), []

    @app.handler
    async def store(event: Order, ctx: Context):
        app.tries.append((event.event_id, ctx.attempt, time.monotonic()))
        if app.is_down:
            raise ConnectionError("the database is away")
        app.stored.add(event.event_id)

    @app.handler
    async def audit(event: Order):
        app.audited.append(event.event_id)

    return app
