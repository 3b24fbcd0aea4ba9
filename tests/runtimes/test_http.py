"""Under functions-framework's gunicorn, and under uvicorn."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from cloudevents.conversion import to_binary, to_structured
from cloudevents.http import CloudEvent

from eventsource_fn import ConfigurationError, Publisher
from eventsource_fn.runtimes.gcp import http_function
from tests.support import ROOT
from tests.support.buses import unique
from tests.support.orders import body, make_app, order
from tests.support.shims import Web, push

PUBLISHED = "google.cloud.pubsub.topic.v1.messagePublished"


def cloudevent(event_id, data, kind="Order"):
    return CloudEvent({"type": kind, "source": "shop", "id": event_id}, data)


@pytest.mark.parametrize("mode", [to_binary, to_structured])
def test_cloudevents_from_the_sdk(web, mode):
    name = unique()
    headers, data = mode(cloudevent(name, {"fails": 0}))
    assert web.request(data, headers, path="/any/path") == 200
    assert name in web.handled()
    headers, data = mode(cloudevent(name, {"fails": 1}))
    assert web.request(data, headers) == 500


def test_a_batch_fails_as_a_whole_but_every_event_runs(web):
    headers, good = {"Content-Type": "Application/CloudEvents-Batch+json"}, unique()
    batch = [
        json.loads(to_structured(cloudevent(*it))[1])
        for it in ((unique(), {"fails": 1}), (good, {}))
    ]
    assert web.request(batch, headers) == 500
    assert good in web.handled()
    assert [web.request(it, headers) for it in (batch[1:], [], b"[{")] == [200, 200, 500]


def test_header_values_are_decoded_and_credentials_left_out(web):
    name = unique()
    headers = {
        "ce-specversion": "1.0",
        "ce-type": "Order",
        "ce-source": "s",
        "ce-id": f'"{name}%20%C3%A9"',
    }
    assert web.request({}, headers | {"Authorization": "Bearer x", "dapr-api-token": "x"}) == 200
    assert web.handled()[f"{name} é"]["headers"].keys() == headers.keys()


@pytest.mark.parametrize(
    "mode", [None, to_binary, to_structured], ids=["push", "eventarc", "structured"]
)
def test_pubsub_tells_the_attempt(web, mode):
    name = unique()
    data = push(body(name, fails=2), deliveryAttempt=3)
    headers, data = mode(cloudevent("m-1", data, PUBLISHED)) if mode else ({}, data)
    assert web.request(data, headers) == 200
    assert web.handled()[name]["attempt"] == 3


def test_unwrapped_push(web):
    name = unique()
    assert web.request({}, {"x-goog-pubsub-message-id": name, "event-type": "Order"}) == 200
    assert name in web.handled()


def test_cloud_scheduler_over_http_and_through_pubsub(web):
    tick = {"event_type": "eventsource_fn.Tick", "job": "nightly"}

    def scheduler(name, day):
        time = f"2027-01-{day}T18:30:00.5-08:00"
        return {
            "X-CloudScheduler": "true",
            "X-CloudScheduler-JobName": name,
            "X-CloudScheduler-ScheduleTime": time,
        }

    assert web.request(b"", scheduler("prod-nightly", 10), method="GET") == 200
    assert web.request(tick, scheduler("anything", 11)) == 200
    assert web.request(tick | {"job": "missing"}, scheduler("nightly", 12)) == 500
    event = {"eventType": "Order", "eventId": "from scheduler", "job": "nightly"}
    assert web.request(event, scheduler("orders", 12)) == 200
    assert "from scheduler" in web.handled()
    message = push(json.dumps(tick).encode())
    message["message"]["publishTime"] = "2027-01-14T02:30:01.5Z"
    assert web.request(message) == 200
    assert {it for it in web.handled() if "@" in it} == {
        f"nightly@2027-01-{d}T02:30:00Z" for d in (11, 12, 14)
    }


def test_nothing_is_an_empty_success(web):
    assert [web.request(it) for it in (b"", {}, {"entries": []})] == [500] * 3


def test_a_body_past_the_limit_is_refused(web):
    assert web.request(body("large", padding="x" * 100_000)) == 500
    assert web.request(body("fits", padding="x" * 99_000)) == 200


def test_concurrent_requests_share_one_loop_and_one_lifespan(web):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(web.request, [body(f"meet-{n}") for n in range(4)])) == [200] * 4
    assert web.notes.read_text().count("lifespan entered") == 1


def test_the_health_route(asgi):
    assert [asgi.request(method="GET", path=path) for path in ("/health", "/healthz", "/")] == [
        200,
        200,
        404,
    ]


@pytest.mark.parametrize("kind", ["gcp", "asgi"])
def test_the_lifespan_is_exited_at_shutdown(tmp_path, kind):
    with Web(kind, tmp_path) as server:
        assert server.request(body("e")) == 200
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(60)
    assert list(server.handled()) == ["lifespan entered", "e", "lifespan exited"]


def test_googles_other_signatures_fail_rather_than_drop_events():
    with pytest.raises(ConfigurationError, match="--trigger-http"):
        http_function(make_app())(cloudevent("e", {}))


@pytest.mark.parametrize(("kind", "folder"), [("gcp", "gcp"), ("asgi", "http")])
def test_the_deployable_entry_points_serve_the_example(tmp_path, kind, folder):
    with Web(kind, tmp_path, ROOT / "runtimes" / folder / "main.py") as server:
        assert server.request({"event_type": "order.paid", "order_id": "1", "total": 1}) == 200


def test_the_deployment_files_retry_and_keep_dead_letters():
    def kinds(name):
        return {
            it["kind"]: it["spec"]
            for it in yaml.safe_load_all((ROOT / "runtimes/http" / name).read_text())
        }

    knative, dapr = kinds("knative.yaml"), kinds("dapr.yaml")
    delivery = knative["Trigger"]["delivery"]
    assert delivery["retry"] > 3
    assert delivery["deadLetterSink"]["ref"]["kind"] in knative
    assert dapr["Subscription"]["deadLetterTopic"]
    retry = dapr["Resiliency"]["targets"]["components"][dapr["Subscription"]["pubsubname"]][
        "inbound"
    ]["retry"]
    assert dapr["Resiliency"]["policies"]["retries"][retry]["maxRetries"] > 3


@pytest.mark.parametrize("kind", ["gcp", "asgi"])
def test_tokens_and_the_handshake(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("EVENTSOURCE_FN_HTTP_TOKEN", "ours\n")
    monkeypatch.setenv("APP_API_TOKEN", "daprs")
    monkeypatch.setenv("EVENTSOURCE_FN_HTTP_ORIGINS", "a.example, eventgrid.azure.net")
    with Web(kind, tmp_path) as server:
        for wrong in ("", "Bearer", "Bearer our", "Bearer daprs", "Basic ours", "Bearer é"):
            assert server.request(body("refused"), {"Authorization": wrong}) == 500
        assert server.request(b"", {"X-CloudScheduler": "true"}, method="GET") == 500
        assert server.request(body("dapr"), {"dapr-api-token": "daprs"}) == 200
        with Publisher(f"http://bearer:ours@127.0.0.1:{server.port}") as publisher:
            publisher.publish(order("published"))
        assert server.handled().keys() == {"lifespan entered", "dapr", "published"}
        for origin, allowed in (("eventgrid.azure.net",) * 2, ("b.example", None)):
            status = server.request(headers={"WebHook-Request-Origin": origin}, method="OPTIONS")
            assert server.last_headers["WebHook-Allowed-Origin"] == allowed
            assert status == (200 if allowed else 405)
        assert kind == "gcp" or server.request(method="GET", path="/health") == 200


def test_an_empty_token_opens_no_door(monkeypatch):
    monkeypatch.setenv("EVENTSOURCE_FN_HTTP_TOKEN", "")
    with pytest.raises(ConfigurationError, match="is empty"):
        http_function(make_app())
