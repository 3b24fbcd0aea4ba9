"""The settings of a template's SQS queues."""

from __future__ import annotations

import json
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from .model import Template
from .triggers import Trigger
from .values import Link, Unknown, UnresolvedError, dig, known, listed, number, text_of

_FOUR_DAYS = 345_600


class Queue:
    """Raises `UnresolvedError` for whatever the template does not tell."""

    def __init__(self, template: Template, reference: Any, role: str = "its queue") -> None:
        if not (name := template.find("AWS::SQS::Queue", known(reference, role), "QueueName")):
            raise UnresolvedError(f"{role}, {text_of(reference)}, is not defined in this template")
        self.name = name
        self._template = template
        self._properties = template.properties(self.name)

    def lets_send(self, service: str) -> bool:
        """Conditions on the sender are not looked at."""
        template = self._template
        for name in template.names_of("AWS::SQS::QueuePolicy", "AWS::SQS::QueueInlinePolicy"):
            policy = template.with_resource_enabled(name).properties(name)
            queues = listed(known(policy.get("Queues") or policy.get("Queue"), "a policy's queue"))
            if any(self.name in text_of(known(it, "a policy's queue")) for it in queues):
                document = known(policy.get("PolicyDocument"), "its queue's policy")
                if any(_allows_sending(it, service) for it in listed(dig(document, "Statement"))):
                    return True
        if template.names_of("AWS::Serverless::Connector"):
            raise UnresolvedError("a connector may write its queue's policy")
        return False

    @property
    def uses_the_aws_managed_key(self) -> bool:
        return self._properties.get("KmsMasterKeyId") == "alias/aws/sqs"

    @property
    def is_fifo(self) -> bool:
        return text_of(known(self._properties.get("FifoQueue"), "FifoQueue")) == "true"

    @property
    def visibility(self) -> int:
        return number(self._properties.get("VisibilityTimeout"), "VisibilityTimeout", 30)

    @property
    def retention(self) -> int:
        period = self._properties.get("MessageRetentionPeriod")
        return number(period, "MessageRetentionPeriod", _FOUR_DAYS)

    @property
    def redrive_target(self) -> Link | Unknown | str | None:
        target: Link | Unknown | str | None = dig(self._redrive, "deadLetterTargetArn")
        return target

    @property
    def max_receives(self) -> int:
        return number(dig(self._redrive, "maxReceiveCount"), "maxReceiveCount", 10)

    @property
    def _redrive(self) -> Any:
        policy = known(self._properties.get("RedrivePolicy"), "RedrivePolicy")
        with suppress(ValueError):
            return json.loads(policy) if isinstance(policy, str) else policy


def _allows_sending(statement: Any, service: str) -> bool:
    principal = dig(known(statement, "its queue's policy"), "Principal")
    anyone = principal == "*" or dig(principal, "AWS") == "*"
    actions = (text_of(it).lower() for it in listed(dig(statement, "Action")))
    return (
        dig(statement, "Effect") == "Allow"
        and (anyone or service in listed(dig(principal, "Service")))
        and any(fnmatchcase("sqs:sendmessage", it) for it in actions)
    )


def queue_of(trigger: Trigger) -> Queue:
    return Queue(trigger.function.template, dig(trigger.properties, "Queue"))
