"""A template's functions and their triggers, whether SAM's shorthand or plain resources."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ..core.errors import ConfigurationError
from .template import Link, Template, Unknown, dig

_FUNCTION_TYPES = ("AWS::Serverless::Function", "AWS::Lambda::Function")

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
# By the service in the source's resource type or ARN.
_SERVICES = {"sqs": "sqs", "kinesis": "kinesis", "dynamodb": "dynamodb", "msk": "kafka"}


class Trigger(msgspec.Struct):
    name: str
    kind: str  # a value of _SAM_EVENTS, "stream" if Kinesis or DynamoDB, or "other"
    properties: Any  # under the names of SAM's shorthand
    function: Function


class Function:
    def __init__(self, template: Template, name: str) -> None:
        self.template = template
        self.name = name
        self.properties = template.properties(name)

    def variable(self, name: str) -> Any:
        return dig(self.properties, "Environment", "Variables", name)

    @property
    def timeout(self) -> Any:
        return self.properties.get("Timeout", 3)

    @property
    def on_failure(self) -> Any:
        """Where an asynchronous invocation goes once Lambda has given up on it."""
        own = self.properties
        found = [
            dig(own, "EventInvokeConfig", "DestinationConfig", "OnFailure"),
            dig(own, "DeadLetterQueue", "TargetArn"),
            dig(own, "DeadLetterConfig", "TargetArn"),
        ]
        for _, config, _ in self._resources("AWS::Lambda::EventInvokeConfig"):
            if self._is_me(config.get("FunctionName")):
                found.append(dig(config, "DestinationConfig", "OnFailure", "Destination"))
        return next(filter(None, found), None)

    def triggers(self) -> Iterator[Trigger]:
        events = self.properties.get("Events") or {}
        for name, event in events.items() if isinstance(events, dict) else [("Events", events)]:
            kind = _SAM_EVENTS.get(str(dig(event, "Type")), "other")
            yield Trigger(f"{self.name}.{name}", kind, dig(event, "Properties") or {}, self)
        for name, mapping, function in self._resources("AWS::Lambda::EventSourceMapping"):
            if isinstance(mapping.get("FunctionName"), Unknown):
                yield Trigger(name, "other", mapping, function)
            elif self._is_me(mapping.get("FunctionName")):
                queue = {"Queue": mapping.get("EventSourceArn")}
                yield Trigger(name, self._kind_of(mapping), mapping | queue, function)
        yield from self._asynchronous_triggers()

    def _asynchronous_triggers(self) -> Iterator[Trigger]:
        for kind in ("AWS::Events::Rule", "AWS::Scheduler::Schedule"):
            for name, rule, function in self._resources(kind):
                for target in _listed(rule.get("Targets")) or [rule.get("Target")]:
                    if self._is_me(dig(target, "Arn")):
                        trigger = "schedule" if "ScheduleExpression" in rule else "rule"
                        yield Trigger(name, trigger, rule | target, function)
        for name, subscription, function in self._resources("AWS::SNS::Subscription"):
            if self._is_me(subscription.get("Endpoint")):
                yield Trigger(name, "sns", subscription, function)
        for name, topic, function in self._resources("AWS::SNS::Topic"):
            if any(self._is_me(dig(it, "Endpoint")) for it in _listed(topic.get("Subscription"))):
                yield Trigger(name, "sns", {}, function)
        for name, bucket, function in self._resources("AWS::S3::Bucket"):
            targets = _listed(dig(bucket, "NotificationConfiguration", "LambdaConfigurations"))
            if any(self._is_me(dig(target, "Function")) for target in targets):
                yield Trigger(name, "s3", {}, function)

    def _resources(self, kind: str) -> Iterator[tuple[str, dict[str, Any], Function]]:
        """Each with its properties, and this function, as they are when it is switched on."""
        for name in self.template.names_of(kind):
            template = self.template.with_resource_on(name)
            function = self if template is self.template else Function(template, self.name)
            yield name, template.properties(name), function

    def _is_me(self, value: Any) -> bool:
        if isinstance(value, Link):
            kind = self.template.type_of(value.resource)
            if kind in ("AWS::Lambda::Alias", "AWS::Lambda::Version"):
                value = self.template.properties(value.resource).get("FunctionName")
        if isinstance(value, str):
            return bool({self.name, self.properties.get("FunctionName")} & set(value.split(":")))
        return bool(value == Link(self.name))

    def _kind_of(self, mapping: dict[str, Any]) -> str:
        source = mapping.get("EventSourceArn")
        label = self.template.type_of(source.resource) if isinstance(source, Link) else source
        for word in re.split(":+", label.lower())[:3] if isinstance(label, str) else ():
            if word in _SERVICES:
                return _SERVICES[word]
        hints = {"Topics": "kafka", "Queues": "mq", "StartingPosition": "stream"}
        return next((kind for key, kind in hints.items() if key in mapping), "sqs")


def functions_of(template: Template, chosen: str | None) -> list[Function]:
    """The chosen function, or else every one that may be written in Python."""
    names = [name for kind in _FUNCTION_TYPES for name in template.names_of(kind)]
    if chosen and chosen not in names:
        raise ConfigurationError(
            f"the template has no function {chosen}, only {', '.join(names) or 'none'}"
        )
    functions = [
        Function(template.with_resource_on(name), name) for name in ([chosen] if chosen else names)
    ]
    found = [each for each in functions if chosen or _may_be_python(each.properties.get("Runtime"))]
    if not found:
        raise ConfigurationError("the template has no Python function")
    return found


def _may_be_python(runtime: Any) -> bool:
    return not isinstance(runtime, str) or runtime.startswith(("python", "provided"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
