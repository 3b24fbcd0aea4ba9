"""The actions that a function calls for each of our variables, and whether its role has them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from ...app.manifest import Manifest
from ...app.variables import DEAD_LETTERS, DEDUPE_STORE, EMIT_TO
from ..aws import SERVICES, Service
from ..template.functions import Function
from ..template.values import (
    Link,
    Unknown,
    dig,
    first_unknown,
    last_name,
    listed,
    scheme_and_location,
    text_of,
)
from .findings import WITHOUT_PROGRESS, Finding

# Those of SAM's policy templates that allow an action of `SERVICES`.
_POLICY_TEMPLATES = {
    "SQSSendMessagePolicy": ["sqs:SendMessage*"],
    "SNSPublishMessagePolicy": ["sns:Publish"],
    "SNSCrudPolicy": ["sns:Publish"],
    "EventBridgePutEventsPolicy": ["events:PutEvents"],
    "DynamoDBCrudPolicy": ["dynamodb:Batch*Item", "dynamodb:DeleteItem", "dynamodb:PutItem"],
    "DynamoDBReadPolicy": ["dynamodb:BatchGetItem"],
    "DynamoDBWritePolicy": ["dynamodb:BatchWriteItem", "dynamodb:PutItem"],
}
_MANAGED_POLICIES = {
    r"AWSLambda\w*ExecutionRole|AWSXrayWriteOnlyAccess|AWSXRayDaemonWriteAccess": [],
    r"AdministratorAccess|PowerUserAccess": ["*"],
    r"AmazonSQSFullAccess": ["sqs:*"],
    r"AmazonSNSFullAccess": ["sns:*"],
    r"AmazonDynamoDBFullAccess\w*": ["dynamodb:*"],
    r"AmazonEventBridgeFullAccess|CloudWatchEventsFullAccess": ["events:*"],
}
_POLICY_TYPES = ("AWS::IAM::Policy", "AWS::IAM::ManagedPolicy", "AWS::IAM::RolePolicy")


class _Grant(msgspec.Struct, frozen=True):
    actions: list[Any]
    resources: list[Any] = msgspec.field(default_factory=lambda: ["*"])
    is_denial: bool = False


def check_role(app: Manifest, function: Function) -> Iterator[Finding]:
    used = [DEAD_LETTERS] + [EMIT_TO] * app.may_emit + [DEDUPE_STORE] * bool(app.dedupe_handlers)
    for variable in used:
        service, location = _target_of(function, variable)
        for action in service.calls:
            allowed = _is_allowed(function, action, service, location)
            fix = f"allow {action} on {location}"
            if isinstance(allowed, Unknown):
                problem = f"only {allowed.why} could allow {action}, which {variable} needs"
                yield Finding("unchecked", function.name, problem, fix)
            elif not allowed:
                problem = f"its role lacks {action}, so every use of {variable} fails"
                yield Finding("loss", function.name, problem, fix)
    yield from _check_progress(function)


def _check_progress(function: Function) -> Iterator[Finding]:
    service, location = _target_of(function, DEDUPE_STORE)
    answers = {it: _is_allowed(function, it, service, location) for it in service.progress_calls}
    if missing := " and ".join(it for it, allowed in answers.items() if allowed is not True):
        unknown = first_unknown(answers.values())
        problem = (
            f"only {unknown.why} could allow {missing}, without which {WITHOUT_PROGRESS}"
            if unknown
            else f"its role lacks {missing}, so {WITHOUT_PROGRESS}"
        )
        yield Finding("note", function.name, problem, f"allow {missing} on {location}")


def _target_of(function: Function, variable: str) -> tuple[Service, str]:
    """The service and the resource that the variable's URL names."""
    scheme, location = scheme_and_location(function.variable(variable))
    return SERVICES.get(scheme, Service()), location


def _is_allowed(function: Function, action: str, service: Service, location: str) -> bool | Unknown:
    """`Unknown` if only a policy that cannot be read here could allow it."""
    resource = function.template.find(service.resource_type, location, service.name_key)
    names, grants = {resource, last_name(location)}, list(_grants(function))
    if found := [it for it in grants if isinstance(it, _Grant) and _covers(it, action, names)]:
        return not any(each.is_denial for each in found)
    return first_unknown(grants) or False


def _covers(grant: _Grant, action: str, names: set[str | None]) -> bool:
    def is_ours(resource: Any) -> bool:
        last = last_name(resource)
        return isinstance(resource, Unknown) or any(fnmatchcase(it, last) for it in names if it)

    is_named = any(fnmatchcase(action.lower(), text_of(it).lower()) for it in grant.actions)
    return is_named and any(map(is_ours, grant.resources))


def _grants(function: Function) -> Iterator[_Grant | Unknown]:
    template, own = function.template, function.properties
    if template.has_connectors(function.name):
        yield Unknown("a connector")
    if (role := own.get("Role")) is None:
        for policy in listed(own.get("Policies")):
            yield from _of_policy(function, policy)
        # SAM adds these by itself.
        for target in (
            dig(own, "EventInvokeConfig", "DestinationConfig", "OnFailure", "Destination"),
            dig(own, "DeadLetterQueue", "TargetArn"),
        ):
            yield _Grant(["sqs:SendMessage", "sns:Publish"], listed(target))
    elif isinstance(role, Link) and template.type_of(role.resource) == "AWS::IAM::Role":
        properties = template.properties(role.resource)
        policies = listed(properties.get("Policies")) + listed(properties.get("ManagedPolicyArns"))
        for name in filter(template.is_enabled, template.names_of(*_POLICY_TYPES)):
            attached = template.properties(name)
            if role in listed(attached.get("Roles") or attached.get("RoleName")):
                policies.append(attached)
        for policy in policies:
            yield from _of_policy(function, policy)
    else:
        yield Unknown("a role from outside the template")


def _of_policy(function: Function, policy: Any) -> Iterator[_Grant | Unknown]:
    if isinstance(policy, Link):
        policy = function.template.properties(policy.resource)
    if isinstance(policy, Unknown):
        yield policy
    elif not isinstance(policy, dict):
        name = text_of(policy).rpartition("/")[2]
        found = (it for pattern, it in _MANAGED_POLICIES.items() if re.fullmatch(pattern, name))
        actions = next(found, None)
        yield Unknown(f"the managed policy {name}") if actions is None else _Grant(actions)
    elif statements := dig(policy.get("PolicyDocument", policy), "Statement"):
        for each in listed(statements):
            if not isinstance(each, dict) or "NotAction" in each or "NotResource" in each:
                yield each if isinstance(each, Unknown) else Unknown("a statement with a Not")
            elif each.get("Effect") != "Deny" or "Condition" not in each:
                is_denial = each.get("Effect") == "Deny"
                yield _Grant(listed(each.get("Action")), listed(each.get("Resource")), is_denial)
    else:
        for name, parameters in policy.items():
            values = list(parameters.values()) if isinstance(parameters, dict) else []
            yield _Grant(_POLICY_TEMPLATES.get(name, []), values)
