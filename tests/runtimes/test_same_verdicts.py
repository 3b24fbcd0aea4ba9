"""One table of scenarios through every shim."""

import asyncio

import pytest

from eventsource_fn import App, HandlerDispatchError
from eventsource_fn.runtimes.aws import lambda_handler
from eventsource_fn.testing import kinesis_event, lambda_context, sqs_event
from tests.support.orders import body
from tests.support.shim_app import app
from tests.support.shims import Azure, push

# The body, and who fails with what.
SCENARIOS = {
    "success": (body("e"), []),
    "one failure": (body("e", fails=9), ["charge: ValueError"]),
    "two failures": (
        body("e", fails=9, both=True),
        ["audit: HandlerAbortedError", "charge: ValueError"],
    ),
    "permanent": (body("e", permanent=True), ["charge: PermanentError"]),
    "undecodable": (b"{nope", ["<message>: DeserializationError"]),
    "no handler": (b'{"event_type": "Other"}', ["<message>: NoHandlerError"]),
}
SHARED = ("lambda-kinesis", "azure-event_hub")


def failures_in_process(shim, data):
    platform, trigger = shim.split("-")

    async def on_azure():
        # The app's host stays with one loop, as it does in Azure's worker.
        fresh = App("orders")
        fresh.include(app)
        await getattr(Azure(fresh), trigger)(data)

    try:
        if platform == "azure":
            asyncio.run(on_azure())
        else:
            build = sqs_event if trigger == "sqs" else kinesis_event
            lambda_handler(app)(build(data), lambda_context())
    except HandlerDispatchError as error:
        return [f"{name}: {type(each).__name__}" for name, each in error.failures]
    return []


def failures_over_http(server, data):
    already = len(server.log.read_text())
    status = server.request(push(data))
    logged = [
        text for text in server.log.read_text()[already:].splitlines() if " failed on " in text
    ]
    assert status == (500 if logged else 200)
    return sorted(f"{text.split()[0]}: {text.split(': ')[1]}" for text in logged)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    "shim", ["lambda-sqs", "gcp", "asgi", "azure-service_bus", "azure-storage_queue", *SHARED]
)
def test_the_verdict_is_the_same(request, shim, scenario):
    data, expected = SCENARIOS[scenario]
    if scenario == "no handler" and shim in SHARED:
        expected = []
    if "-" in shim:
        assert failures_in_process(shim, data) == expected
    else:
        assert failures_over_http(request.getfixturevalue(shim), data) == expected
