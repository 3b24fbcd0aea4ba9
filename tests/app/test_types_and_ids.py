import functools

import msgspec
import pytest

from eventsource_fn import App, ConfigurationError, Depends, Event
from eventsource_fn.testing import deliver
from tests.support.producers import cloudevent, collecting, eventbridge


class Placed(Event):
    n: int = 0


class Logged(Event):
    eventType: str  # noqa: N815


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "kafka", "sqs"])
@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"event_type": '"Placed"'}, None),
        ({"eventType": "Placed"}, None),
        ({"event-type": "Placed"}, None),
        ({"ce_type": '"Placed"'}, None),
        ({"__TypeId__": '"Placed"'}, "__TypeId__"),
        ({"x-github-event": "Placed"}, "X-GitHub-Event"),
    ],
)
def test_a_header_names_the_type(headers, setting, broker):
    app = collecting(Placed, type_field=setting)
    assert deliver(app, {"n": 1}, headers=headers, broker=broker).outcomes == ["acked"]


def test_a_dotted_path_starts_at_the_body_or_at_an_envelope():
    app = collecting(Placed, type_field="meta.kind", id_field="meta.ids.own")
    deliver(app, {"meta": {"kind": "Placed", "ids": {"own": 7}}}, {"meta.kind": "Placed"})
    assert (len(app.seen), app.seen[0].event_id) == (2, "7")
    app = collecting(Placed, type_field="detail.call", id_field="X-Delivery")
    deliver(app, eventbridge({"call": "Placed"}, "API Call"), headers={"x-delivery": "d-1"})
    assert [it.event_id for it in app.seen] == ["d-1"]


def test_id_field_makes_a_bodys_id_count_inside_an_envelope():
    app = collecting(Placed, id_field="eventId")
    deliver(app, cloudevent(data={"eventId": 77}))
    assert app.seen[0].event_id == "77"


def test_each_source_may_have_a_default_event():
    app = collecting(Placed | Logged, default_event={"orders": Placed, "audit": Logged})
    deliver(app, {"n": 1}, source="orders", headers={"eventType": "unheard of"})
    deliver(app, {"eventType": "WARN"}, source="audit")
    assert [type(it) for it in app.seen] == [Placed, Logged]
    assert deliver(app, {"eventType": "WARN"}, source="orders").outcomes == ["skipped"]
    (letter,) = deliver(app, {"n": 1}, source="other").dead_letters
    assert "no class for 'other'" in letter.error_message


@pytest.mark.parametrize(
    "options",
    [{"default_event": {"a": dict}}, {"type_field": 1}, {"decoder": len}, {"decoder": "gzip"}],
)
def test_a_wrong_setting_is_refused(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        App("test", **options)


def test_a_field_with_the_envelopes_name_is_refused_with_advice():
    with pytest.raises(ConfigurationError, match=r'field\(name="event_id"\)'):

        class Booked(Event):
            event_id: int

    with pytest.raises(ConfigurationError, match=r'field\(name="event_type"\)'):

        class Audited(Event):
            event_type: str


class Booked(Event):
    concert: int = msgspec.field(name="event_id")
    kind: str = msgspec.field(name="event_type")


def test_that_advice_works_for_another_producers_messages_and_for_ours():
    app = collecting(Booked, dedupe=True, default_event=Booked)
    theirs, ours = {"event_id": 77, "event_type": "rock"}, Booked(concert=77, kind="rock")
    assert deliver(app, theirs, theirs, ours, ours).dead_letters == []
    assert [(it.concert, it.kind) for it in app.seen] == [(77, "rock")] * 3
    assert ours in app.seen


def passing_on(function, is_async=True):
    async def wrapper(*args):
        return function(*args)

    return functools.wraps(function)(wrapper if is_async else lambda *args: function(*args))


@pytest.mark.parametrize("is_async", [True, False])
def test_a_coroutine_that_a_decorator_returns_is_run(is_async):
    app, seen = App("test"), []

    async def alone(event: Placed):
        seen.append(event.n)

    async def provided(event: Placed, n=Depends(lambda: 2)):
        seen.append(n)

    for each in (alone, provided):
        app.handler(passing_on(passing_on(each), is_async))
    deliver(app, Placed(n=1))
    assert sorted(seen) == [1, 2]


def test_a_generator_behind_a_decorator_is_refused_or_fails():
    async def generator(event: Placed):
        yield

    with pytest.raises(ConfigurationError, match="generator"):
        App("test").handler(passing_on(generator))
    app = App("test")

    @app.handler
    def hiding(event: Placed):
        return generator(event)

    assert "generator" in deliver(app, Placed()).dead_letters[0].error_message


def test_a_renamed_class_can_have_its_envelopes_keys_as_data_too():
    class Seat(Event, rename="camel"):
        concert: int = msgspec.field(name="eventId")

    app = collecting(Seat, dedupe=True)
    deliver(app, *[{"eventType": "Seat", "eventId": 77}] * 2)
    assert [it.concert for it in app.seen] == [77, 77]
