"""What triggers a function, whether written in SAM's shorthand or as plain resources."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from .functions import Function
from .template import Unknown, dig

_SAM_EVENTS = {
    "SQS": "sqs",
    "Kinesis": "kinesis",
    "DynamoDB": "dynamodb",
    "MSK": "kafka",
    "SelfManagedKafka": "kafka",
    "MQ": "mq",
    "SNS": "sns",
    "S3": "s3",
    "EventBridgeRule": "rule",
    "CloudWatchEvent": "rule",
    "Schedule": "schedule",
    "ScheduleV2": "schedule",
}
_MAPPED_SERVICES = {"sqs": "sqs", "kinesis": "kinesis", "dynamodb": "dynamodb", "msk": "kafka"}
_MAPPING_HINTS = {"Topics": "kafka", "Queues": "mq", "StartingPosition": "stream"}
_PUSHING_SERVICES = {"s3": ("s3",), "sns": ("sns",), "events": ("rule", "schedule")}


class Trigger(msgspec.Struct):
    name: str
    # A value of _SAM_EVENTS; "stream" for Kinesis or DynamoDB; "permission" for a source that
    # is set up elsewhere; or "other".
    kind: str
    properties: Any  # under the names of SAM's shorthand
    function: Function  # as it is when this trigger is switched on
    is_on: bool = True
    is_scheduler: bool = False  # EventBridge Scheduler, rather than a scheduled rule
    via_queue: bool = False  # it sends to a queue that the function reads


def triggers_of(function: Function) -> list[Trigger]:
    found = [*_shorthand(function), *_mappings(function)]
    queues = [dig(each.properties, "Queue") for each in found if each.kind == "sqs"]
    for trigger, target in _senders(function):
        if isinstance(target, Unknown):
            trigger.kind = "other"
        elif not function.is_named_by(target):
            if target is None or target not in queues:
                continue
            trigger.via_queue = True
        found.append(trigger)
    kinds = {trigger.kind for trigger in found if not trigger.via_queue}
    for trigger in _resources(function, "AWS::Lambda::Permission", "permission"):
        service = str(trigger.properties.get("Principal")).partition(".")[0]
        is_elsewhere = service in _PUSHING_SERVICES and kinds.isdisjoint(_PUSHING_SERVICES[service])
        if is_elsewhere and function.is_named_by(trigger.properties.get("FunctionName")):
            found.append(trigger)
    return found + [Trigger(name, "other", {}, function) for name in function.template.macros]


def _shorthand(function: Function) -> Iterator[Trigger]:
    events = function.properties.get("Events") or {}
    for key, event in events.items() if isinstance(events, dict) else [("Events", events)]:
        name, sam_type = f"{function.name}.{key}", str(dig(event, "Type"))
        kind, properties = _SAM_EVENTS.get(sam_type, "other"), dig(event, "Properties") or {}
        trigger = Trigger(name, kind, properties, function, is_scheduler=sam_type == "ScheduleV2")
        if kind == "sns" and (queue := dig(properties, "SqsSubscription", "QueueArn")):
            trigger.via_queue = True
            yield Trigger(name, "sqs", {"Queue": queue}, function)
        yield trigger


def _mappings(function: Function) -> Iterator[Trigger]:
    for trigger in _resources(function, "AWS::Lambda::EventSourceMapping", "other"):
        mapping = trigger.properties
        if function.is_named_by(mapping.get("FunctionName")):
            mapping["Queue"] = source = mapping.get("EventSourceArn")
            hinted = next((kind for key, kind in _MAPPING_HINTS.items() if key in mapping), "sqs")
            trigger.kind = _MAPPED_SERVICES.get(function.template.service_of(source), hinted)
            yield trigger
        elif isinstance(mapping.get("FunctionName"), Unknown):
            yield trigger


def _senders(function: Function) -> Iterator[tuple[Trigger, Any]]:
    """Every resource that pushes events somewhere, once for each of its targets."""
    for resource_type in ("AWS::Events::Rule", "AWS::Scheduler::Schedule"):
        for trigger in _resources(function, resource_type, "rule"):
            rule = trigger.properties
            trigger.kind = "schedule" if "ScheduleExpression" in rule else "rule"
            trigger.is_scheduler = "Scheduler" in resource_type
            for target in _listed(rule.get("Targets") or rule.get("Target")):
                merged = rule | target if isinstance(target, dict) else rule
                yield msgspec.structs.replace(trigger, properties=merged), dig(target, "Arn")
    for resource_type, kind, path, key in (
        ("AWS::SNS::Subscription", "sns", (), "Endpoint"),
        ("AWS::SNS::Topic", "sns", ("Subscription",), "Endpoint"),
        (
            "AWS::S3::Bucket",
            "s3",
            ("NotificationConfiguration", "LambdaConfigurations"),
            "Function",
        ),
        ("AWS::Pipes::Pipe", "other", (), "Target"),
    ):
        for trigger in _resources(function, resource_type, kind):
            for target in _listed(dig(trigger.properties, *path)):
                is_for_people = str(dig(target, "Protocol")).startswith(("email", "sms", "http"))
                if not is_for_people:
                    yield msgspec.structs.replace(trigger, properties=target), dig(target, key)


def _resources(function: Function, resource_type: str, kind: str) -> Iterator[Trigger]:
    for name in function.template.names_of(resource_type):
        template = function.template.with_resource_on(name)
        switched = function if template is function.template else Function(template, function.name)
        yield Trigger(
            name, kind, template.properties(name), switched, function.template.is_on(name)
        )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
