import asyncio
import functools
import sqlite3
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import Annotated

import pytest

from eventsource_fn import App, ConfigurationError, Context, Depends, Event, HandlerDispatchError
from eventsource_fn.testing import deliver

tenant = ContextVar("tenant", default=None)


class Order(Event):
    n: int = 0


class Billed(Event):
    pass


def make_app(handler, **options):
    app = App("orders", max_retries=0)
    app.handler(**options)(handler)
    return app


def test_each_kind_of_provider_runs_once_per_call_and_exits_in_reverse():
    steps = []

    def plain(event: Order, ctx: Context[int]):
        steps.append("plain")
        return event.n + ctx.state

    async def waiting(n: Annotated[int, Depends(plain)]):
        return n + 1

    def generator(n=Depends(waiting)):
        yield n + 1
        steps.append("generator left")

    @asynccontextmanager
    async def managed(*, n=Depends(generator), again=Depends(plain)):
        yield n + 1
        steps.append("managed left")

    class Service:
        def __init__(self, event, n=Depends(managed), own=100):
            self.total = n + own

    async def bill(event: Order, service: Annotated[Service, Depends(Service)], ctx: Context):
        steps.append((service.total, ctx.handler, ctx.event_type, ctx.event_id))

    assert deliver(make_app(bill), Order(n=10, event_id="e"), state=20).outcomes == ["acked"]
    assert steps == ["plain", (133, "bill", "Order", "e"), "managed left", "generator left"]


def test_plain_providers_and_a_plain_handler_share_a_thread_with_async_ones_between(tmp_path):
    @contextmanager
    def connection():
        db = sqlite3.connect(tmp_path / "db", timeout=30)  # It refuses any other thread.
        try:
            yield db
        finally:
            db.close()

    async def pause(db=Depends(connection)):
        await asyncio.sleep(0.001)

    def transaction(db=Depends(connection), _=Depends(pause)):
        with db:
            yield db

    def store(event: Order, db=Depends(transaction)):
        db.execute("insert into orders values (?)", [event.n])
        if event.n % 10 == 0:
            raise ValueError("refused")

    with connection() as db:
        db.execute("create table orders (n)")
        result = deliver(make_app(store), *(Order(n=n) for n in range(40)))
        assert [letter.error_message for letter in result.dead_letters] == ["refused"] * 4
        stored = [n for (n,) in db.execute("select n from orders order by n")]
    assert stored == [n for n in range(40) if n % 10]


@pytest.mark.parametrize("is_async", [True, False])
def test_a_generator_that_catches_the_exception_makes_no_success(is_async):
    seen = []

    def outer():
        try:
            yield
        except ValueError as error:
            seen.append(str(error))

    def plain(_=Depends(outer)):
        with suppress(ValueError):
            yield

    async def waiting(_=Depends(outer)):
        with suppress(ValueError):
            yield

    async def bill(event: Order, _=Depends(waiting if is_async else plain)):
        raise ValueError("declined")

    (letter,) = deliver(make_app(bill), Order()).dead_letters
    assert [letter.error_message] == seen == ["declined"]


def test_a_failed_commit_emits_nothing_and_leaves_no_dedupe_record():
    commits = []

    async def transaction():
        yield
        commits.append(None)
        if len(commits) == 1:
            raise OSError("the commit failed")

    app = App("orders")

    @app.handler(dedupe=True)
    def bill(event: Order, ctx: Context, _=Depends(transaction)):
        ctx.emit(Billed())

    result = deliver(app, Order())
    assert (result.outcomes, len(result.emitted), len(commits)) == (["retry", "acked"], 1, 2)


@pytest.mark.parametrize("style", ["plain", "waits", "swallows", "blocks", "slow provider"])
async def test_a_call_that_ran_out_of_time_is_rolled_back_once_it_has_returned(style):
    steps = []

    def transaction():
        time.sleep(0.2 * (style == "slow provider"))
        try:
            yield
            steps.append("commit")
        except BaseException:
            steps.append("rollback")
            raise

    def plain(event: Order, _=Depends(transaction)):
        time.sleep(0.4)
        steps.append("returned")

    async def waiting(event: Order, _=Depends(transaction)):
        with suppress(*[asyncio.CancelledError] * (style == "swallows")):
            time.sleep(0.3) if style == "blocks" else await asyncio.sleep(30)

    app = make_app(plain if style == "plain" else waiting, timeout=0.1)
    with pytest.raises(HandlerDispatchError, match="did not finish within"):
        await app.dispatch(Order())
    assert steps == ["returned"] * (style == "plain") + ["rollback"]


def test_a_hung_thread_does_not_hold_up_the_end_and_is_rolled_back_when_it_returns(monkeypatch):
    monkeypatch.setattr("eventsource_fn.engine.watchdog.CLEANUP_SECONDS", 0.05)
    release, left = threading.Event(), threading.Event()

    def transaction():
        try:
            yield
        except BaseException:
            left.set()

    def hang(event: Order, _=Depends(transaction)):
        release.wait(60)

    (letter,) = deliver(make_app(hang, timeout=0.2), Order()).dead_letters
    assert (letter.error_type, left.is_set()) == ("TimeoutError", False)
    release.set()
    assert left.wait(10)


def test_context_variables_pass_both_ways_between_the_thread_and_the_task():
    seen = []

    async def outer():
        yield
        seen.append(tenant.get())

    def scope(event: Order, _=Depends(outer)):
        token = tenant.set(event.n)
        yield
        tenant.reset(token)

    async def inner(_=Depends(scope)):
        tenant.set(tenant.get() + 1)

    def bill(event: Order, _=Depends(inner)):
        seen.append(tenant.get())

    assert deliver(make_app(bill), Order(n=1)).outcomes == ["acked"]
    assert seen == [2, None]


def test_overrides_reach_nested_providers_and_a_fake_may_wrap_the_real_one():
    seen = []

    def settings():
        return "real"

    def client(name=Depends(settings)):
        return f"{name} client"

    async def spy(real=Depends(client)):
        yield f"spied {real}"

    def bill(event: Order, it=Depends(client)):
        seen.append(it)

    app = make_app(bill)
    deliver(app, Order(), overrides={settings: lambda: "fake", client: spy})
    deliver(app, Order())
    assert seen == ["spied fake client", "real client"]
    with pytest.raises(ConfigurationError, match="a provider is a function, not 'fake'"):
        deliver(app, Order(), overrides={settings: "fake"})


def chicken(egg: "Annotated[int, Depends(egg)]"):
    pass


def egg(chicken: "Annotated[int, Depends(chicken)]"):
    pass


def of_a_bill(bill: Billed):
    pass


def unresolved(it: "Missing"):  # noqa: F821
    pass


@pytest.mark.parametrize(
    ("provider", "message"),
    [
        (chicken, "cycle: chicken needs egg needs chicken"),
        (lambda url: None, "nothing supplies `url` of <lambda>"),
        (functools.partial(of_a_bill), "`bill` of of_a_bill does not take a Order"),
        (unresolved, "parameter `it`: name 'Missing' is not defined"),
        (None, "a provider is a function, not None"),
    ],
)
def test_a_mistake_is_refused_at_registration_with_the_parameters_name(provider, message):
    def bill(event: Order, db=Depends(provider)):
        pass

    with pytest.raises(ConfigurationError, match=f"handler bill: parameter `db`: .*{message}"):
        make_app(bill)


def test_a_default_does_not_hide_a_provider_and_a_coroutine_is_awaited():
    seen = []

    def bill(event: Order, db: Annotated[str, Depends(lambda: asyncio.sleep(0, "db"))] = ""):
        seen.append(db)

    deliver(make_app(bill), Order())
    assert seen == ["db"]
