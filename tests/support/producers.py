"""Other producers' envelopes. Each takes what goes inside, its own id, and a type if it has one."""

import json
from base64 import b64encode

from eventsource_fn import App, Context

TIME = "2027-01-01T00:00:00Z"


def base64_of(inner):
    return b64encode(inner if isinstance(inner, bytes) else json.dumps(inner).encode()).decode()


def sns(inner, id="sns", **attributes):
    typed = {name: {"Type": "String", "Value": value} for name, value in attributes.items()}
    return {
        "TopicArn": "arn",
        "MessageId": id,
        "Timestamp": TIME,
        "MessageAttributes": typed,
        "Message": inner if isinstance(inner, str) else json.dumps(inner),
    }


def eventbridge(inner, kind="Placed", id="bridge"):
    return {"id": id, "detail-type": kind, "source": "shop", "time": TIME, "detail": inner}


def pubsub(inner, id="pubsub", **rest):
    message = {"data": base64_of(inner), "messageId": id, "publishTime": TIME, **rest}
    return {"subscription": "s", "message": message}


def cloudevent(kind="Placed", **rest):
    return {
        "specversion": "1.0",
        "type": kind,
        "source": "shop",
        "id": "cloud",
        "time": TIME,
        **rest,
    }


def event_grid(inner, kind="Placed", id="grid"):
    return {
        "id": id,
        "eventType": kind,
        "eventTime": TIME,
        "subject": "carts/1",
        "data": inner,
        "topic": "/shop",
        "dataVersion": "1",
        "metadataVersion": "1",
    }


def masstransit(inner, kind="Placed", id="transit"):
    return {
        "messageId": id,
        "sentTime": TIME,
        "headers": {"tenant": "t-1"},
        "message": inner,
        "messageType": [f"urn:message:Shop.Contracts:{kind}", "urn:message:Shop:IEvent"],
    }


def connect(inner):
    return {"schema": {"type": "struct", "fields": []}, "payload": inner}


def collecting(cls, app=None, dedupe=False, **options):
    """An app whose `seen` and `contexts` list what its one handler was called with."""
    app = app or App("test", retry_delay=0, **options)
    app.seen, app.contexts = [], []

    @app.handler(dedupe=dedupe)
    async def record(event: cls, ctx: Context):
        app.seen.append(event)
        app.contexts.append(ctx)

    return app
