import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from eventsource_fn import App, ConfigurationError, Event
from eventsource_fn.runtimes.aws import lambda_handler
from eventsource_fn.testing import deliver, eventbridge_event, lambda_context

STORED_AT = datetime(2020, 1, 2, tzinfo=UTC)


class Paid(Event):
    total: Decimal
    currency: str


def make_app(**options):
    app, seen = App("billing", **options), []

    @app.handler
    async def book(event: Paid):
        seen.append(event)

    return app, seen


def stored(event_type="Paid", **fields):
    envelope = {"event_type": event_type, "event_id": "e1", "occurred_at": STORED_AT.isoformat()}
    return json.dumps(envelope | fields)


def test_an_upcast_runs_before_validation_and_on_bodies_that_are_valid_already():
    app, seen = make_app()
    app.upcast("Paid")(lambda data: {"currency": "usd"} | data)
    app.upcast(Paid)(lambda data: data | {"currency": data["currency"].upper()})
    result = deliver(app, stored(total="1"), stored(total="2", currency="eur"))
    assert result.outcomes == ["acked", "acked"]
    assert [(each.total, each.currency) for each in seen] == [(1, "USD"), (2, "EUR")]


def test_renames_chain_and_the_event_keeps_its_id_and_time():
    app, seen = make_app()
    app.upcast("Settled")(lambda data: {"event_type": "Paid", "total": data["sum"]})
    app.upcast("Charged")(lambda data: {"event_type": "Settled", "sum": data["cents"] / 100})
    app.upcast("Paid")(lambda data: {"total": data["total"], "currency": "USD"})
    deliver(app, stored("Charged", cents=250))
    assert seen == [
        Paid(event_id="e1", occurred_at=STORED_AT, total=Decimal("2.5"), currency="USD")
    ]


def test_a_rename_through_the_apps_own_type_field():
    app, seen = make_app(type_field="kind")

    @app.upcast("charged")
    def rename(data):
        data["kind"] = "Paid"
        return data

    deliver(app, json.dumps({"kind": "charged", "total": "1", "currency": "USD"}))
    assert [each.total for each in seen] == [1]


def test_a_function_upcasts_a_type_that_only_the_envelope_names():
    app, seen = make_app()
    app.upcast("Charged")(lambda data: data | {"event_type": "Paid", "currency": "USD"})
    payload = eventbridge_event({"total": "3"}) | {"detail-type": "Charged", "id": "bridge"}
    lambda_handler(app)(payload, lambda_context())
    assert [(each.event_id, each.total) for each in seen] == [("bridge", 3)]


async def test_dispatch_upcasts_an_object_of_a_class_that_the_app_has_left_behind():
    class Charged(Event):
        total: Decimal

    app, seen = make_app()
    app.upcast("Charged")(lambda data: data | {"event_type": "Paid", "currency": "USD"})
    await app.dispatch(Charged(total=Decimal(4), event_id="old"))
    assert [(each.event_id, each.total) for each in seen] == [("old", 4)]


def test_numbers_that_an_upcast_leaves_alone_keep_every_digit():
    app, seen = make_app()
    app.upcast("Paid")(lambda data: data | {"currency": type(data["total"] * 1.5).__name__})
    rng = random.Random(1)
    totals = [f"{rng.randrange(10**22)}.{rng.randrange(10**9)}0" for _ in range(50)]
    deliver(app, *(f'{{"event_type": "Paid", "total": {total}}}' for total in totals))
    assert [(str(each.total), each.currency) for each in seen] == [(it, "float") for it in totals]


def test_a_handler_of_every_event_gets_the_upcast_data():
    app, seen = App("audit"), []

    @app.handler
    async def audit(event: Event):
        seen.append((event.event_type, event.data["n"]))

    app.upcast("Old")(lambda data: data | {"event_type": "New", "n": 2})
    deliver(app, stored("Old", n=1))
    assert seen == [("New", 2)]


@pytest.mark.parametrize(
    ("upcast", "message"),
    [
        (lambda data: data["cents"], "the upcast <lambda> raised KeyError: 'cents'"),
        (lambda data: None, "the upcast <lambda> must return a dict, not NoneType"),
        (lambda data: data | {"total": object()}, "the upcast of Charged gave no JSON"),
        (lambda data: data | {"event_type": "Paid"}, "missing required field `total`"),
        (lambda data: data | {"event_type": "Back"}, "circle: Charged to Back to Charged"),
        (lambda data: data | {"event_type": "Payed"}, "Charged gave Payed, which has no handler"),
        (lambda data: data, "Charged gave Charged, which has no handler"),
    ],
)
def test_a_faulty_upcast_dead_letters_the_stored_bytes_at_once(upcast, message):
    app, seen = make_app()
    app.upcast("Charged")(upcast)
    app.upcast("Back")(lambda data: data | {"event_type": "Charged"})
    result = deliver(app, body := stored("Charged"), stored(total="1", currency="USD"))
    (letter,) = result.dead_letters
    assert message in letter.error_message
    assert (letter.body, letter.attempts, len(seen)) == (body.encode(), 1, 1)


def test_an_upcast_may_give_a_type_that_is_ignored():
    app, _ = make_app()
    app.upcast("Charged")(lambda data: data | {"event_type": "Obsolete"})
    app.ignore("Obsolete")
    assert deliver(app, stored("Charged")).outcomes == ["skipped"]


def test_include_takes_the_upcasts():
    other, seen = make_app()
    other.upcast("Paid")(lambda data: data | {"currency": "USD"})
    (app := App("all")).include(other)
    deliver(app, stored(total="1"))
    assert [each.currency for each in seen] == ["USD"]


def test_mistakes_are_refused_at_registration():
    app, _ = make_app()

    async def waits(data):
        return data

    with pytest.raises(ConfigurationError, match=r'@app.upcast\("OrderPlaced"\)'):
        app.upcast(waits)
    for wrong in (waits, lambda: 1, lambda data, ctx: data):
        with pytest.raises(ConfigurationError, match="plain function of one dict"):
            app.upcast("Paid")(wrong)
