import asyncio
import contextvars
import logging
import pickle
import threading
import time
from contextlib import asynccontextmanager

import pytest

from eventsource_fn import App, Context, HandlerDispatchError, InMemoryEventBus, PermanentError
from eventsource_fn.testing import deliver, deliver_async
from tests.support.orders import Order, Shipped, make_app, order


async def failure_of(app, event=None):
    with pytest.raises(HandlerDispatchError) as raised:
        await app.dispatch(event or order("e"))
    return raised.value


async def test_handlers_run_at_once_and_failures_are_aggregated(caplog):
    app, meeting = make_app(), asyncio.Barrier(2)
    for name in ("left", "right"):

        @app.handler(name=name)
        async def meet(event: Order):
            await meeting.wait()

    error = await failure_of(app, order("e", fails=1, both=True))
    assert [(name, type(e)) for name, e in error.failures] == [
        ("audit", KeyError),
        ("charge", ValueError),
    ]
    assert (
        str(error)
        == "2 handler failures: audit: KeyError: 'no ledger'; charge: ValueError: no funds"
    )
    logged = [
        (r.levelno, r.handler, r.event_type, r.event_id, r.attempt, r.exc_info[0])
        for r in caplog.records
    ]
    assert logged == [(logging.ERROR, name, "Order", "e", 1, type(e)) for name, e in error.failures]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


async def test_the_error_survives_except_star():
    with pytest.raises(HandlerDispatchError) as rest:
        try:
            await make_app().dispatch(order("e", fails=1, both=True))
        except* KeyError as group:
            assert [name for name, _ in group.failures] == ["audit"]
    assert [name for name, _ in rest.value.failures] == ["charge"]


def test_its_text_names_every_handler_within_a_kilobyte():
    text = str(
        HandlerDispatchError((f"handler{n}", ValueError("é\udc80\n" * 9000)) for n in range(12))
    )
    assert len(text.encode()) <= 1024
    assert all(f"handler{n}: ValueError" in text for n in range(12))


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError

    def __bool__(self):
        return False


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("has_sibling", [True, False])
@pytest.mark.parametrize(
    "error",
    [
        asyncio.CancelledError(),
        SystemExit(3),
        GeneratorExit(),
        StopIteration(),
        ValueError("\udc80"),
        UnprintableError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_whatever_a_handler_raises_is_its_own_failure(error, has_sibling, is_async, muted):
    app = make_app(max_retries=1) if has_sibling else App("orders", max_retries=1)

    def plain(event: Order):
        if event.event_id == "bad":
            raise error

    async def coroutine(event: Order):
        plain(event)

    app.handler(name="odd")(coroutine if is_async else plain)
    result = deliver(app, order("bad"), order("good"))
    assert sorted(result.outcomes) == ["acked", "dead_lettered", "retry"]
    assert result.dead_letters[0].handlers == ("odd",)
    assert not has_sibling or app.handled.count("bad") == 1


@pytest.mark.parametrize("waits", [True, False])
def test_a_handler_that_cancels_its_task_harms_no_other_message(waits):
    app = App("orders", concurrency=1, max_retries=0)

    @app.handler
    async def handle(event: Order):
        if event.event_id == "bad":
            asyncio.current_task().cancel()
        if waits or event.event_id == "good":
            await asyncio.sleep(0)

    assert deliver(app, order("bad"), order("good")).outcomes == [
        "dead_lettered" if waits else "acked",
        "acked",
    ]


def test_96_blocking_handlers_all_run_at_once():
    app, meeting = App("orders", max_retries=0), threading.Barrier(96, timeout=30)
    for name in "abc":

        @app.handler(name=name)
        def block(event: Order):
            meeting.wait()

    assert deliver(app, *(order(str(n)) for n in range(32))).outcomes == ["acked"] * 32


def test_no_more_than_concurrency_run_at_once():
    app, running, peaks = App("orders", concurrency=3), set(), []

    @app.handler
    async def work(event: Order):
        running.add(event.event_id)
        await asyncio.sleep(0.01)
        peaks.append(len(running))
        running.remove(event.event_id)

    deliver(app, *(order(str(n)) for n in range(12)))
    assert max(peaks) == 3


@pytest.mark.parametrize("style", ["waits", "thread", "blocks", "swallows"])
def test_each_attempt_has_a_fresh_timeout(style):
    app, budgets = App("orders"), []

    def thread(event: Order, ctx: Context):
        budgets.append(ctx.remaining())
        time.sleep(1)

    async def coroutine(event: Order, ctx: Context):
        budgets.append(ctx.remaining())
        try:
            time.sleep(0.25) if style == "blocks" else await asyncio.sleep(1)
        except asyncio.CancelledError:
            if style != "swallows":
                raise

    app.handler(name="slow", timeout=0.2)(thread if style == "thread" else coroutine)
    (letter,) = deliver(app, order("e")).dead_letters
    assert (letter.error_type, letter.error_message) == (
        "TimeoutError",
        "slow did not finish within 0.2 s",
    )
    assert len(budgets) == 4
    assert all(0 < budget <= 0.2 for budget in budgets)


@pytest.mark.parametrize("broker", ["redis", "kafka"])
def test_a_timed_out_thread_keeps_its_key(broker):
    app, steps = App("orders", max_retries=1), []

    @app.handler(timeout=0.1)
    def slow(event: Order, ctx: Context):
        steps.append("start")
        time.sleep(0.4 if (event.event_id, ctx.attempt) == ("a", 1) else 0)
        steps.append("end")

    deliver(app, order("a", key="k"), order("b", key="k"), broker=broker)
    assert steps == ["start", "end"] * 3


def test_only_all_permanent_failures_skip_the_retries():
    assert len(deliver(make_app(), order("e", permanent=True, both=True)).outcomes) == 4
    app = App("orders")

    @app.handler
    async def grouped(event: Order):
        raise ExceptionGroup("tasks", [PermanentError(), PermanentError()])

    assert deliver(app, order("e")).outcomes == ["dead_lettered"]


def test_context_variables_do_not_leak_into_the_next_message():
    app, tenant, seen = App("orders", concurrency=1), contextvars.ContextVar("tenant"), []

    @app.handler
    async def handle(event: Order):
        seen.append(tenant.get(None))
        tenant.set(event.event_id)
        await asyncio.sleep(0)
        seen.append(tenant.get())

    deliver(app, order("a"), order("b"))
    assert seen == [None, "a", None, "b"]


def test_only_a_successful_handlers_events_are_emitted_and_their_ids_are_stable():
    app, keys = App("orders", max_retries=1), set()

    @app.handler
    def a(event: Order, ctx: Context):
        keys.add(ctx.idempotency_key)
        for _ in range(2):
            ctx.emit(Shipped(order=event.event_id))
        ctx.emit(Shipped(order="named", event_id="mine"))

    @app.handler
    def b(event: Order, ctx: Context):
        keys.add(ctx.idempotency_key)
        if event.fails:
            ctx.emit(Shipped(order="from b"))
            raise ValueError

    events = order("x", fails=1), order("x", fails=1), order("y")
    emitted = [each for event in events for each in deliver(app, event).emitted]
    assert [event.order for event in emitted] == ["x", "x", "named"] * 2 + ["y", "y", "named"]
    ids = [event.event_id for event in emitted]
    assert ids[:3] == ids[3:6]
    assert len(set(ids)) == 5
    assert "mine" in ids
    assert len(keys) == 4


async def test_a_failed_publish_is_the_emitting_handlers_failure():
    app, contexts = App("orders"), []

    @app.handler
    async def ship(event: Order, ctx: Context):
        contexts.append(ctx)
        ctx.emit(Shipped(order="1"))

    class Down:
        async def publish(self, *events):
            raise ConnectionError

    with pytest.raises(HandlerDispatchError, match="ship: ConnectionError"):
        await app.dispatch(order("e"), publisher=Down())
    assert "nowhere to go" in str(await failure_of(app))
    with pytest.raises(RuntimeError, match="after its handler had finished"):
        contexts[0].emit(Shipped(order="late"))


async def test_dispatch_needs_a_handler_unless_the_type_is_ignored():
    app = make_app()
    assert "no handler for Shipped" in str(await failure_of(app, Shipped(order="1")))
    app.ignore(Shipped)
    await app.dispatch(Shipped(order="1"))


async def test_in_memory_publish_swallows_logs_and_does_not_retry(caplog):
    app = make_app()
    await InMemoryEventBus(app).publish(
        order("a", fails=9, both=True), order("b"), Shipped(order="1")
    )
    assert app.runs == [("a", 1), ("b", 1)]
    assert [record.handler for record in caplog.records] == ["audit", "charge"]


async def test_in_memory_handlers_can_emit_and_publish_on_their_own_key():
    app, seen = App("orders", concurrency=1), []
    bus = InMemoryEventBus(app)

    @app.handler
    async def chain(event: Order, ctx: Context):
        seen.append(event.event_id)
        if event.event_id == "first":
            ctx.emit(order("emitted", key="k"))
            await bus.publish(order("nested", key="k"))

    await bus.publish(order("first", key="k"))
    assert seen == ["first", "nested", "emitted"]


def test_the_lifespan_is_entered_once_and_exited_with_the_loop():
    steps = []

    @asynccontextmanager
    async def lifespan():
        steps.append("enter")
        yield "state"
        steps.append("exit")

    app = App("orders", lifespan=lifespan)

    @app.handler
    def use(event: Order, ctx: Context):
        steps.append(ctx.state)

    async def main():
        await asyncio.gather(app.dispatch(order("a")), InMemoryEventBus(app).publish(order("b")))

    asyncio.run(main())
    assert steps == ["enter", "state", "state", "exit"]


async def test_an_ordering_key_that_raises_fails_only_its_event():
    class Keyless(Shipped):
        @property
        def ordering_key(self):
            return {"fine": "k"}[self.order]

    app = App("orders")

    @app.handler
    async def handle(event: Keyless):
        pass

    bodies = ({"event_type": "Keyless", "order": name} for name in ("bad", "fine"))
    assert (await deliver_async(app, *bodies)).outcomes == ["dead_lettered", "acked"]


def test_async_handlers_are_reported_in_the_order_of_their_events(monkeypatch):
    # On a busy machine, a pause for the event loop could fall between any two of them.
    monkeypatch.setattr("eventsource_fn.concurrency.bursts._LONGEST_BURST", 3600)
    app = App("orders")

    @app.handler
    async def handle(event: Order, ctx: Context):
        assert ctx.attempt > event.fails

    outcomes = deliver(app, order("a", fails=1), order("b"), Shipped(order="1"), b"?").outcomes
    assert outcomes == ["retry", "acked", "skipped", "dead_lettered", "acked"]
