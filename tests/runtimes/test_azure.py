import inspect
import json
import runpy
import types
import typing
from datetime import UTC, datetime, timedelta

import azure.functions as func
import pytest

from eventsource_fn import App, HandlerDispatchError, Tick
from eventsource_fn.app.schedules import Schedule
from eventsource_fn.runtimes.azure.timer import Timer
from tests.support import ROOT
from tests.support.buses import Bus
from tests.support.orders import body, make_app
from tests.support.shims import Azure


def retry_of(function):
    return function.get_settings_dict("retry_policy")


def test_the_deployable_app_indexes_as_the_worker_demands():
    functions = runpy.run_path(str(ROOT / "runtimes/azure/function_app.py"))["functions"]
    indexed = Azure(None, functions).functions
    assert list(indexed) == [
        "service_bus_orders",
        "storage_orders",
        "event_hub_orders",
        "job_release_stock",
    ]
    for function in indexed.values():
        (binding,) = json.loads(function.get_function_json())["bindings"]
        run = function.get_user_function()
        assert inspect.iscoroutinefunction(run)
        hints = typing.get_type_hints(run)
        assert hints.keys() - {"context", "return"} == {binding["name"]}
        converter = func.meta.get_binding_registry().get(binding["type"])
        assert converter.check_input_type_annotation(hints[binding["name"]])


def test_event_hubs_retries_without_limit():
    assert retry_of(Azure(make_app()).functions["event_hub_h"])["max_retry_count"] == "-1"


async def test_queues_tell_the_attempt_and_the_type():
    app = make_app()
    azure = Azure(app)
    await azure.storage_queue(body("stored", fails=1), attempt=2)
    await azure.service_bus(b'{"fails": 2}', "service_bus_t_s", 3, {"event_type": "Order"})
    assert app.runs == [("stored", 2), ("m-1", 3)]


async def test_event_hubs_holds_a_key_behind_its_failure():
    app = make_app()
    azure, bodies = Azure(app), (b"{}", b'{"fails": 1}', b"{}")
    properties = [{"event_type": name} for name in ("Other", "Order", "Order")]
    with pytest.raises(HandlerDispatchError):
        await azure.event_hub(*bodies, properties=properties)
    await azure.event_hub(*bodies, retries=1, properties=properties)
    assert app.runs == [("h-3-1", 1), ("h-3-1", 2), ("h-3-2", 2)]


@pytest.mark.parametrize("kind", ["redis", "rabbitmq", "kafka"])
async def test_event_hubs_moves_on_after_its_own_dead_letter(make_bus, monkeypatch, kind):
    bus: Bus = make_bus(kind)
    url = bus.url.partition("?")[0]
    monkeypatch.setenv("EVENTSOURCE_FN_DEAD_LETTERS", f"{url}?prefix={bus.prefix}")
    app = make_app(retry_delay=0)
    await Azure(app).event_hub(body("poison", fails=9), body("next"))
    assert app.handled == ["next"]
    (letter,) = await bus.dead_letters()
    assert (letter.body, letter.attempts) == (body("poison", fails=9), 4)


async def test_a_timer_runs_its_job_only_when_it_is_due_and_fails_with_it():
    app, ticks = App("jobs"), []

    @app.schedule("30 3 * * *", timezone="Europe/Berlin")
    async def nightly(tick: Tick):
        ticks.append(tick.event_id)
        raise ValueError

    azure = Azure(app)
    await azure.timer("nightly", "2026-01-10T01:30:00+00:00")
    with pytest.raises(HandlerDispatchError, match="nightly: ValueError"):
        await azure.timer("nightly", "2026-01-10T02:30:00+00:00")
    assert ticks == ["nightly@2026-01-10T02:30:00Z"]
    assert retry_of(azure.functions["job_nightly"])["max_retry_count"] == "3"


def test_sunday_at_half_past_six_in_azures_dialect():
    assert Timer(Schedule("30 6 * * 0", "UTC")).expression == "0 30 6 * * 0"
    assert Timer(Schedule("30 6 * * 7", "UTC")).expression == "0 30 6 * * 0"


def test_on_a_host_with_a_zone_of_its_own_the_timer_covers_any_offset(monkeypatch):
    monkeypatch.setenv("WEBSITE_TIME_ZONE", "India Standard Time")
    assert Timer(Schedule("0 3 * * *", "Asia/Kolkata")).expression == "0 0,15,30,45 * * * *"


@pytest.mark.parametrize(
    ("cron", "zone", "start"),
    [
        ("30 2 * * *", "Europe/Berlin", "2027-03-26"),
        ("30 2 * * *", "Europe/Berlin", "2027-10-29"),
        ("15 9 * * *", "Asia/Kathmandu", "2027-01-01"),
        ("0 6 1 * 0", "UTC", "2027-01-30"),
    ],
)
@pytest.mark.parametrize("has_record", [True, False])
def test_the_timer_fires_each_tick_once_even_when_it_wakes_early(cron, zone, start, has_record):
    schedule = Schedule(cron, zone)
    timer, moment = Timer(schedule), datetime.fromisoformat(start).replace(tzinfo=UTC)
    firings, end = Schedule(timer.expression.removeprefix("0 "), "UTC"), moment + timedelta(days=4)
    fired, expected, tick = [], [], moment
    while (moment := firings.after(moment)) < end:
        fired.append(
            timer.due(
                moment.isoformat() if has_record else None,
                False,
                moment - timedelta(milliseconds=5),
            )
        )
    while (tick := schedule.after(tick)) < end:
        expected.append(tick)
    assert expected
    assert list(filter(None, fired)) == expected


@pytest.mark.parametrize(("lock", "waits"), [(600, (19, 20)), (7, (3, 5)), (1, (-9, 0))])
async def test_service_bus_waits_out_the_backoff_within_its_lock(monkeypatch, lock, waits):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr("eventsource_fn.runtimes.azure.asyncio", types.SimpleNamespace(sleep=sleep))
    until = f"{datetime.now(UTC) + timedelta(seconds=lock):%Y-%m-%dT%H:%M:%SZ}"
    facts = {"DeliveryCount": "2", "UserProperties": {}, "LockedUntil": until}
    with pytest.raises(HandlerDispatchError):
        await Azure(make_app(retry_delay=10)).call(
            "service_bus_q", func.meta.Datum(body("e", fails=9), "bytes"), **facts
        )
    assert waits[0] <= slept[0] <= waits[1]
