from __future__ import annotations

import functools
from contextlib import asynccontextmanager

import pytest

from eventsource_fn import App, ConfigurationError, Context, Event, Tick
from eventsource_fn.testing import deliver
from tests.support.orders import Order, Shipped, make_app, order


def unannotated(event): ...
def not_an_event(event: dict): ...
def nothing(): ...
def wrong_second(event: Order, db: dict): ...
def third(event: Order, ctx: Context, db): ...
def keyword(event: Order, *, db: dict): ...
def undefined(event: Missing): ...  # noqa: F821
def a_tick(tick: Tick): ...
def generator(event: Order):
    yield


@pytest.mark.parametrize(
    "function",
    [
        unannotated,
        not_an_event,
        nothing,
        wrong_second,
        third,
        keyword,
        undefined,
        a_tick,
        generator,
        Order,
    ],
)
def test_a_wrong_signature_is_an_error_at_registration(function):
    with pytest.raises(ConfigurationError, match=function.__name__):
        App("test").handler(function)


def test_names_must_differ():
    def charge(event: Order): ...

    app = make_app()
    with pytest.raises(ConfigurationError, match="two handlers are named charge"):
        app.handler(charge)
    assert app.handler(name="again")(charge) is charge


def test_wire_names_must_differ():
    class Impostor(Event, tag="Order"):
        pass

    def other(event: Impostor): ...

    with pytest.raises(ConfigurationError, match="are both 'Order' on the wire"):
        make_app().handler(other)


@pytest.mark.parametrize(
    "options",
    [
        {"max_retries": -1},
        {"retry_delay": float("nan")},
        {"concurrency": 0},
        {"lifespan": 3},
        {"default_event": dict},
    ],
)
def test_wrong_settings_are_refused(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        App("test", **options)


def test_unions_partials_objects_and_wrappers_are_handlers():
    app, seen = App("test"), []

    async def note(label, event: Order | Shipped):
        seen.append((label, event.event_type))

    class Listener:
        async def __call__(self, event: Shipped):
            await note("object", event)

    async def inner(event: Order):
        await note("wrapped", event)

    app.handler(functools.partial(note, "partial"))
    app.handler(Listener())
    app.handler(functools.wraps(inner)(lambda event: inner(event)))
    deliver(app, order("a"), Shipped(order="a"))
    assert sorted(seen) == [
        ("object", "Shipped"),
        ("partial", "Order"),
        ("partial", "Shipped"),
        ("wrapped", "Order"),
    ]


def test_included_handlers_keep_their_own_apps_state():
    steps = []

    def lifespan_of(name):
        @asynccontextmanager
        async def lifespan(app):
            yield name
            steps.append(f"{name} closed")

        return lifespan

    main = App("main", lifespan=lifespan_of("main"))
    for part in (App("own", lifespan=lifespan_of("own")), App("bare")):

        @part.handler(name=part.name)
        async def record(event: Order, ctx: Context, name=part.name):
            steps.append(f"{name} got {ctx.state}")

        part.ignore("Noise")
        main.include(part)
    result = deliver(main, order("a"), {"event_type": "Noise"}, broker="sqs")
    assert steps == ["bare got main", "own got own", "own closed", "main closed"]
    assert sorted(result.outcomes) == ["acked", "skipped"]


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("event_type = 'order.placed'", "tag="),
        ("event_type: str = 'order.placed'", "tag="),
        ("def ordering_key(self): return 'k'", "@property"),
        ("items: list = dataclasses.field(default_factory=list)", "msgspec.field"),
        ("paths: dict[str, list[pathlib.Path]]", "the type Path"),
    ],
)
def test_habits_from_other_libraries_are_refused_with_their_fix(source, fix):
    program = f"""
import dataclasses, pathlib
class Mine(Event):
    {source}
app = App("test")
@app.handler
def handle(event: Mine): ...
deliver(app)
"""
    with pytest.raises(ConfigurationError, match=fix):
        exec(compile(program, "mine", "exec", dont_inherit=True), dict(globals()))
