import json
from base64 import b64encode

import pytest

from eventsource_fn import App, Context, Event
from eventsource_fn.testing import deliver


class Placed(Event):
    n: int


def sns(inner, **attributes):
    typed = {name: {"Type": "String", "Value": value} for name, value in attributes.items()}
    return {
        "TopicArn": "arn",
        "MessageId": "sns",
        "Message": json.dumps(inner),
        "MessageAttributes": typed,
    }


def eventbridge(inner, kind="Placed"):
    return {
        "id": "bridge",
        "detail-type": kind,
        "source": "shop",
        "time": "2027-01-01T00:00:00Z",
        "detail": inner,
    }


def pubsub(inner, **rest):
    data = b64encode(json.dumps(inner).encode()).decode()
    return {"subscription": "s", "message": {"data": data, "messageId": "pubsub", **rest}}


def cloudevent(kind="Placed", **rest):
    return {"specversion": "1.0", "type": kind, "source": "shop", "id": "cloud", **rest}


def run(body, **options):
    app, seen = App("test", **options), []

    @app.handler
    def record(event: Placed, ctx: Context):
        seen.append(event)

    return seen, deliver(app, body, broker="sqs").dead_letters


N = {"n": 1}
TYPED = {"event_type": "Placed", "n": 1}


@pytest.mark.parametrize(
    ("body", "event_id"),
    [
        (sns(TYPED), "sns"),
        (sns(TYPED | {"event_id": "own"}), "own"),
        (sns(N, event_type="Placed"), "sns"),
        (eventbridge(N), "bridge"),
        (eventbridge(TYPED, kind="Ignored"), "bridge"),
        (eventbridge('{"n": 1}'), "bridge"),
        (sns(eventbridge(N)), "bridge"),
        (pubsub(TYPED), "pubsub"),
        (pubsub(N, attributes={"ce-type": "Placed", "ce-id": "binary"}), "binary"),
        (cloudevent(data=N), "cloud"),
        (cloudevent(data_base64=b64encode(b'{"n": 1}').decode()), "cloud"),
        (cloudevent("com.dapr.event.sent", data=TYPED), "cloud"),
        (
            cloudevent(
                "google.cloud.pubsub.topic.v1.messagePublished", data=pubsub(cloudevent(data=N))
            ),
            "cloud",
        ),
    ],
)
def test_envelopes_are_opened_wherever_they_arrive(body, event_id):
    (event,), _ = run(body)
    assert (event.n, event.event_id) == (1, event_id)


def test_the_envelopes_time_is_the_events():
    assert run(eventbridge(N))[0][0].occurred_at.isoformat() == "2027-01-01T00:00:00+00:00"


def test_a_carriers_own_type_does_not_hide_the_default():
    assert run(cloudevent("com.dapr.event.sent", data=N), default_event=Placed)[0]


def test_an_event_with_fields_like_an_envelopes_is_left_alone():
    assert run(TYPED | {"Message": "hello", "TopicArn": "mine"})[0]


def nested(depth):
    return eventbridge(nested(depth - 1)) if depth else N


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (cloudevent(data_base64="***"), "`data_base64` is not base64"),
        (cloudevent(data="<xml/>"), "needs a JSON object"),
        ({"TopicArn": "arn", "Message": 5}, "malformed envelope"),
        (nested(9), "more than 8 envelopes"),
    ],
)
def test_a_broken_envelope_is_a_dead_letter_that_keeps_it(body, reason):
    _, (letter,) = run(body)
    assert reason in letter.error_message
    assert json.loads(letter.body) == body
