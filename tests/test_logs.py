import asyncio
import json
import logging
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from eventsource_fn import App
from eventsource_fn.logs import EventFilter, JsonFormatter, TextFormatter
from eventsource_fn.runtimes.http import asgi_app
from eventsource_fn.testing import deliver
from tests.support import ROOT, until
from tests.support.orders import Order, order


def test_the_filter_names_the_event_in_any_handler_and_nothing_outside(caplog):
    app, log = App("orders"), logging.getLogger("shop")
    caplog.handler.addFilter(stamp := EventFilter())

    @app.handler
    def plain(event: Order):
        log.warning(event.event_id)

    @app.handler
    async def waiting(event: Order):
        await asyncio.sleep(0)
        log.warning(event.event_id)

    deliver(app, *(order(f"e-{n}") for n in range(20)))
    log.warning("outside")
    caplog.handler.removeFilter(stamp)
    *inside, outside = caplog.records
    assert {(it.handler, it.event_id == it.message) for it in inside} == {
        ("plain", True),
        ("waiting", True),
    }
    assert (outside.app, outside.event_id, outside.trace_id) == (None, None, None)


@pytest.mark.parametrize("formatter", [JsonFormatter, TextFormatter])
def test_a_traceback_is_printed_again_after_a_minute_with_its_count(formatter, monkeypatch):
    def line_at(seconds, error=KeyError):
        monkeypatch.setattr("eventsource_fn.logs.time.monotonic", lambda: seconds)
        try:
            raise error(seconds)
        except Exception:
            return format(logging.makeLogRecord({"name": "shop", "exc_info": sys.exc_info()}))

    format = formatter().format
    lines = [line_at(0), line_at(1), line_at(2, ValueError), line_at(59), line_at(61), line_at(62)]
    assert ["Traceback" in each for each in lines] == [True, False, True, False, True, False]
    assert "repeats=3" in lines[4] or json.loads(lines[4])["repeats"] == 3


IN_LAMBDA = """
import logging
from awslambdaric import bootstrap
from eventsource_fn.runtimes.aws import lambda_handler
from tests.support.on_call_app import app

logging.getLogger().addHandler(bootstrap.LambdaLoggerHandler(bootstrap.StandardLogSink()))
handler = lambda_handler(app)
for name in "ab":
    handler({"event_type": "Order", "event_id": name, "key": "chatty"}, None)
"""


def test_a_function_logs_json_through_its_platforms_own_handler(monkeypatch):
    monkeypatch.setenv("EVENTSOURCE_FN_LOG_FORMAT", "json")
    lines = subprocess.check_output([sys.executable, "-c", IN_LAMBDA], cwd=ROOT, text=True)
    noted = [json.loads(line) for line in lines.splitlines() if "noted" in line]
    assert [(it["handler"], it["event_id"]) for it in noted] == [("audit", "a"), ("audit", "b")]


WITH_SENTRY = """
import functools, json, sentry_sdk
from eventsource_fn.testing import deliver
from tests.support.orders import make_app, order

class Kept(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            frames = event["exception"]["values"][0]["stacktrace"]["frames"]
            print(event["extra"]["event_id"], frames[-1]["function"])

sentry_sdk.init = functools.partial(sentry_sdk.init, "http://key@127.0.0.1/1", transport=Kept)
{sample}
deliver(make_app(), order("a", fails=9), order("b", fails=9), order("c", fails=1))
"""


def test_the_manuals_sentry_setup_gives_one_event_with_a_stack_per_dead_letter():
    page = (ROOT / "docs/guides/operating.md").read_text()
    sample = next(it for it in page.split("```") if "sentry_sdk.init" in it).removeprefix("python")
    command = [sys.executable, "-c", WITH_SENTRY.format(sample=sample)]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert sorted(printed.splitlines()) == ["a charge", "b charge"]


async def test_the_http_shim_is_healthy_only_while_its_lifespan_is_up():
    dies = asyncio.Queue()

    async def listen():
        raise await dies.get()

    @asynccontextmanager
    async def lifespan():
        async with asyncio.TaskGroup() as group:
            listening = group.create_task(listen())
            yield
            listening.cancel()

    asgi = asgi_app(App("orders", lifespan=lifespan))

    async def is_answered_with(status):
        sent = asyncio.Queue()
        await asgi(
            {"type": "http", "method": "GET", "path": "/health", "headers": []}, None, sent.put
        )
        return sent.get_nowait()["status"] == status

    assert await is_answered_with(200)
    dies.put_nowait(ConnectionError())
    await until(lambda: is_answered_with(503))
    await until(lambda: is_answered_with(200))
