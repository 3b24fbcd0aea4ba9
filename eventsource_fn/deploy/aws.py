"""What an app needs of its deployment on AWS. `generate` provides it, and `check` looks for it."""

from __future__ import annotations

import json

import msgspec

from ..app.events import Tick, wire_name
from ..app.manifest import Manifest
from ..app.routes import ANY_TYPE
from ..codec.aws_events import DynamoDBChange, S3Event

LAMBDA_HANDLER = "handler.handler"  # the entry point in the package that `build` makes
APP_METADATA_KEY = "EventsourceFnApp"  # marks a generated function, and holds its app's name

# EventBridge's names for S3's events, and ours.
S3_TYPES = {"Object Created": "S3ObjectCreated", "Object Deleted": "S3ObjectRemoved"}


class Service(msgspec.Struct, frozen=True):
    """A kind of resource that a variable's URL may name, and the IAM actions used on it."""

    resource_type: str = ""
    name_key: str = ""
    calls: list[str] = []
    probes: list[str] = []  # optional: they only reveal a wrong name early
    progress_calls: list[str] = []  # what a store needs for progress; `calls` are for dedupe


SERVICES = {  # by a URL's scheme
    "sqs": Service("AWS::SQS::Queue", "QueueName", ["sqs:SendMessage"], ["sqs:GetQueueUrl"]),
    "sns": Service("AWS::SNS::Topic", "TopicName", ["sns:Publish"]),
    "eventbridge": Service(
        "AWS::Events::EventBus", "Name", ["events:PutEvents"], ["events:DescribeEventBus"]
    ),
    "dynamodb": Service(
        "AWS::DynamoDB::Table",
        "TableName",
        ["dynamodb:DeleteItem", "dynamodb:PutItem"],
        progress_calls=["dynamodb:BatchGetItem", "dynamodb:BatchWriteItem"],
    ),
}


def actions_for(scheme: str) -> list[str]:
    service = SERVICES.get(scheme, Service())
    return sorted(service.calls + service.probes + service.progress_calls)


def bus_types(app: Manifest) -> list[str]:
    """The handled types that come over a bus: all but the records of S3 and DynamoDB."""
    records = {n for n, it in app.routes.items() if issubclass(it.cls, S3Event | DynamoDBChange)}
    return sorted(app.handled_types - records - {ANY_TYPE, *S3_TYPES})


def tick_input(job: str) -> str:
    instant = "<aws.scheduler.scheduled-time>"
    return json.dumps({"event_type": wire_name(Tick), "job": job, "scheduled_at": instant})
