"""What triggers a function, whether written in SAM's shorthand or as plain resources."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from ...app.variables import PARTIAL_BATCH
from ...runtimes.aws import partial_sources
from .functions import INVOKE_CONFIG, LATEST, Function
from .model import Template
from .values import Link, Unknown, dig, known, listed, number, text_of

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
# These refer to a function only to configure or monitor it, or are already read as triggers.
_NON_TRIGGER_TYPES = tuple(
    f"AWS::{name}"
    for name in (
        "CloudWatch::",
        "CodeDeploy::",
        "IAM::",
        "ApplicationAutoScaling::",
        "SSM::Parameter",
        "Logs::LogGroup",
        "Logs::MetricFilter",
        "Lambda::Permission",
        "Lambda::EventSourceMapping",
        "SQS::QueuePolicy",
        "SNS::TopicPolicy",
        "S3::BucketPolicy",
        "Serverless::Connector",
    )
)


class Trigger(msgspec.Struct):
    name: str
    # A value of _SAM_EVENTS; "stream" for Kinesis or DynamoDB; "permission" for a source that
    # is set up elsewhere; or "other".
    kind: str
    properties: Any  # under the names of SAM's shorthand
    function: Function  # resolved with this trigger's condition true
    is_enabled: bool = True
    is_scheduler: bool = False  # EventBridge Scheduler, rather than a scheduled rule
    via_queue: bool = False  # it sends to a queue that the function reads
    qualifier: str = LATEST  # the alias or version that it invokes

    def setting(self, key: str) -> Any:
        """Raises `UnresolvedError` if only a deployment knows it."""
        return known(dig(self.properties, key), key)

    def number(self, key: str, default: int) -> int:
        return number(dig(self.properties, key), key, default)

    def reports_failures(self) -> bool:
        key = "FunctionResponseTypes"
        if not isinstance(types := self.setting(key), list):
            return False
        return "ReportBatchItemFailures" in [known(it, key) for it in types]

    def declared_partial(self) -> frozenset[str]:
        """The kinds of source to which its function gives partial responses."""
        value = known(self.function.variable(PARTIAL_BATCH), PARTIAL_BATCH)
        return partial_sources(text_of(value or ""))


def triggers_of(function: Function) -> list[Trigger]:
    found = [*_shorthand(function), *_mappings(function)]
    queues = [dig(each.properties, "Queue") for each in found if each.kind == "sqs"]
    for trigger, target in _senders(function):
        if isinstance(target, Unknown):
            trigger.kind = "other"
        elif qualifier := function.qualifier_in(target):
            trigger.qualifier = qualifier
        elif target is not None and target in queues:
            trigger.via_queue = True
        else:
            continue
        found.append(trigger)
    found += list(_from_permissions(function, found))
    return found + _unrecognised(function, {trigger.name for trigger in found})


def _from_permissions(function: Function, found: list[Trigger]) -> Iterator[Trigger]:
    """A permission that no known trigger accounts for stands for one that is set up elsewhere."""
    direct = [trigger for trigger in found if not trigger.via_queue]
    for trigger in _resources(function, "AWS::Lambda::Permission", "permission"):
        name, source = trigger.properties.get("FunctionName"), trigger.properties.get("SourceArn")
        kinds = _PUSHING_SERVICES.get(
            str(trigger.properties.get("Principal")).partition(".")[0], ()
        )
        senders = [each for each in direct if each.kind in kinds]
        if source and "s3" not in kinds:
            senders = [
                it for it in senders if source in (Link(it.name), dig(it.properties, "TopicArn"))
            ]
        qualifier = function.qualifier_in(name)
        if (qualifier or isinstance(name, Unknown)) and not senders:
            trigger.kind = "permission" if kinds and qualifier else "other"
            trigger.qualifier = qualifier or LATEST
            yield trigger


def _unrecognised(function: Function, understood: set[str]) -> list[Trigger]:
    """Any other resource that refers to the function may invoke it, so it counts as a trigger."""
    template = function.template
    names = [
        name
        for name in template.referring_to(function.names)
        if name not in understood
        and not template.type_of(name).startswith(_NON_TRIGGER_TYPES)
        and not _configures(template, name, function)
    ]
    names += [f"{function.name}.FunctionUrlConfig"] * ("FunctionUrlConfig" in function.properties)
    return [Trigger(name, "other", {}, function) for name in (*names, *template.macros)]


def _configures(template: Template, name: str, function: Function) -> bool:
    """Whether this is the function's own invoke config. Another's may have it as a destination."""
    is_a_config = template.type_of(name) == INVOKE_CONFIG
    return is_a_config and bool(
        function.qualifier_in(template.properties(name).get("FunctionName"))
    )


def _shorthand(function: Function) -> Iterator[Trigger]:
    events = function.properties.get("Events") or {}
    for key, event in events.items() if isinstance(events, dict) else [("Events", events)]:
        name, sam_type = f"{function.name}.{key}", str(dig(event, "Type"))
        kind, properties = _SAM_EVENTS.get(sam_type, "other"), dig(event, "Properties") or {}
        trigger = Trigger(name, kind, properties, function, is_scheduler=sam_type == "ScheduleV2")
        trigger.qualifier = function.published_as
        if kind == "sns" and (queue := dig(properties, "SqsSubscription", "QueueArn")):
            trigger.via_queue = True
            yield Trigger(name, "sqs", {"Queue": queue}, function)
        yield trigger


def _mappings(function: Function) -> Iterator[Trigger]:
    for trigger in _resources(function, "AWS::Lambda::EventSourceMapping", "other"):
        mapping = trigger.properties
        if function.qualifier_in(mapping.get("FunctionName")):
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
            for target in listed(rule.get("Targets") or rule.get("Target")):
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
            for target in listed(dig(trigger.properties, *path)):
                is_for_people = str(dig(target, "Protocol")).startswith(("email", "sms", "http"))
                if not is_for_people:
                    yield msgspec.structs.replace(trigger, properties=target), dig(target, key)


def _resources(function: Function, resource_type: str, kind: str) -> Iterator[Trigger]:
    for name in function.template.names_of(resource_type):
        template = function.template.with_resource_enabled(name)
        switched = function if template is function.template else Function(template, function.name)
        yield Trigger(
            name, kind, template.properties(name), switched, function.template.is_enabled(name)
        )
