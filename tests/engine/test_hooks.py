import asyncio
import logging
from contextlib import suppress
from contextvars import ContextVar

import pytest

from eventsource_fn import App, ConfigurationError, Depends, Event, PermanentError
from eventsource_fn.delivery.values import Delivery, Source
from eventsource_fn.hosts.function import Host
from eventsource_fn.testing import deliver

tenant = ContextVar("tenant", default=None)


class Order(Event):
    fails: bool = False


def make_app(steps=None, name="bill", **options):
    app = App("orders", max_retries=0)

    @app.handler(name=name, **options)
    def bill(event: Order):
        if steps is not None:
            steps.append((name, tenant.get()))
        if event.fails:
            raise ValueError("declined")

    return app


def tracing(name, steps):
    async def middleware(event, ctx, call_next):
        steps.append(f"{name} before {ctx.handler}")
        await call_next()
        steps.append(f"{name} after")

    return middleware


def test_the_first_registered_is_outermost_and_an_included_app_keeps_its_own():
    steps = []
    app, other = App("all"), make_app(steps)
    other.middleware(tracing("own", steps))
    app.middleware(tracing("first", steps))
    app.include(other)
    app.middleware(tracing("second", steps))
    deliver(app, Order())
    assert steps == [
        *("first before bill", "second before bill", "own before bill", ("bill", None)),
        *("own after", "second after", "first after"),
    ]


def test_context_variables_reach_providers_plain_handlers_and_the_failures_record(caplog):
    steps, logged = [], []
    app = make_app(steps)

    @app.handler
    async def ship(event: Order, seen=Depends(lambda: tenant.get())):
        steps.append(("ship", seen))

    @app.middleware
    async def scope(event, ctx, call_next):
        token = tenant.set(ctx.event_id)
        try:
            await call_next()
        finally:
            tenant.reset(token)

    log = logging.getLogger("eventsource_fn.handlers")
    log.addFilter(note := lambda record: logged.append(tenant.get()) or True)
    with caplog.at_level(logging.ERROR):
        deliver(app, Order(event_id="acme", fails=True))
    log.removeFilter(note)
    assert (sorted(steps), logged) == ([("bill", "acme"), ("ship", "acme")], ["acme"])


async def swallows(event, ctx, call_next):
    with suppress(ValueError):
        await call_next()


async def skips(event, ctx, call_next):
    pass


async def retries(event, ctx, call_next):
    await swallows(event, ctx, call_next)
    await call_next()


async def translates(event, ctx, call_next):
    try:
        await call_next()
    except ValueError as error:
        raise PermanentError("for good") from error


async def dawdles(event, ctx, call_next):
    await asyncio.sleep(30)


@pytest.mark.parametrize(
    ("middleware", "message"),
    [
        (swallows, "declined"),
        (skips, "skips returned without awaiting call_next()"),
        (retries, "retries called call_next twice"),
        (translates, "for good"),
        (dawdles, "bill did not finish within 0.5 s"),
    ],
)
def test_middleware_cannot_acknowledge_what_was_not_handled(middleware, message):
    app = make_app(timeout=0.5)
    app.middleware(middleware)
    (letter,) = deliver(app, Order(fails=True)).dead_letters
    assert message in letter.error_message


def test_wrong_hooks_are_refused_at_registration():
    with pytest.raises(ConfigurationError, match=r"async def <lambda>\(event, ctx, call_next\)"):
        make_app().middleware(lambda event, ctx, call_next: None)
    with pytest.raises(ConfigurationError, match="skips must take one DeadLetter"):
        make_app().on_dead_letter(skips)


@pytest.mark.parametrize("broker", ["redis", "kafka", "rabbitmq", "sqs"])
def test_each_hook_hears_of_each_dead_letter_and_its_failure_changes_nothing(broker, caplog):
    app, heard = make_app(), []

    @app.on_dead_letter
    async def page(letter):
        raise OSError("the pager is down")

    app.on_dead_letter(heard.append)
    result = deliver(app, Order(), Order(fails=True, event_id="bad"), broker=broker)
    assert sorted(result.outcomes) == ["acked", "dead_lettered"]
    for name in ("event_id", "body", "failures", "attempts", "failed_at", "group"):
        assert [getattr(it, name) for it in heard] == [getattr(result.dead_letters[0], name)]
    assert "page failed on the dead letter bad: OSError: the pager is down" in caplog.text


@pytest.mark.parametrize("is_written", [True, False])
async def test_in_a_function_a_hook_follows_the_write_and_cannot_undo_it(is_written):
    app, heard = make_app(), []

    @app.on_dead_letter
    async def hangs(letter):
        heard.append(letter.event_id)
        await asyncio.sleep(30)

    async def write(delivery, cause):
        if not is_written:
            raise OSError("no queue")

    host = Host(app)
    host.dead_letter = write
    (verdict,) = await host.invoke(Source(system="test"), [Delivery(b"{", "m1")], 0.6)
    await host.close()
    assert (verdict.outcome, heard) == (("dead_lettered", ["m1"]) if is_written else ("retry", []))
