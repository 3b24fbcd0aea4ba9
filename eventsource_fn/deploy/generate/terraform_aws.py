"""The deployment on AWS for Terraform."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ..aws import LAMBDA_HANDLER
from ..project import Project
from . import reasons
from .aws_plan import (
    DLQ_RETENTION,
    QUEUE_RETENTION,
    Mapping,
    Plan,
    Ref,
    allow_statements,
    policy_document,
)
from .hcl import Block, Encoded, Expr, File, joined

_NAME, _ARTIFACT = Expr("var.name"), Expr("var.artifact")
_ACCOUNT = Expr("data.aws_caller_identity.this.account_id")
_TYPES = {
    "function": "aws_lambda_function",
    **dict.fromkeys(("queue", "dlq", "undelivered"), "aws_sqs_queue"),
    "bus": "aws_cloudwatch_event_bus",
    **dict.fromkeys(("topic", "alarm_topic"), "aws_sns_topic"),
    **dict.fromkeys(("bucket", "failed_batches"), "aws_s3_bucket"),
    "stream": "aws_kinesis_stream",
    **dict.fromkeys(("table", "dedupe"), "aws_dynamodb_table"),
}
_RENAMED = {  # Terraform's names that are not CloudFormation's in snake case
    "Destination": "destination_arn",
    "SourceAccessConfigurations": "source_access_configuration",
}
_KEYED_BY_ID = {
    "billing_mode": "PAY_PER_REQUEST",
    "hash_key": "id",
    "attribute": Block(name="id", type="S"),
}
_PREVENT_DESTROY = Block(prevent_destroy=True)


def files(project: Project, root: Path) -> dict[str, str]:
    return {"main.tf": str(_Module(project).file)}


class _Module:
    def __init__(self, project: Project) -> None:
        self._project, self._plan, self.file = project, Plan(project), File()
        provider = {"source": "hashicorp/aws", "version": ">= 6.0"}
        self.file.add("terraform", required_providers=Block(aws=provider))
        why = "Every name starts with this, so give each deployment in an account its own."
        self.file.add("variable", "name", why=why, type=Expr("string"), default=project.slug)
        why = "As `eventsource-fn build --output` has written it."
        self.file.add(
            "variable", "artifact", why=why, type=Expr("string"), default="build/function.zip"
        )
        self._add_function()
        for label, mapping in self._plan.mappings.items():
            self._add_mapping(label, mapping)
        self._add_queues()
        self._add_sources()
        self._add_senders()
        self._add_jobs()
        self._add_alarms()
        for resource in self._plan.resources:
            attribute = "arn" if resource == "topic" else "name"
            self.file.add(
                "output", f"{resource}_{attribute}", value=_value(Ref(resource, attribute))
            )

    def _add(self, kind: str, label: str, why: str = "", /, **body: Any) -> None:
        self.file.add("resource", f"aws_{kind}", label, why=why, **_value(body))

    def _add_role(self, label: str, service: str, statements: list[Any]) -> None:
        trust = {"Effect": "Allow", "Principal": {"Service": f"{service}.amazonaws.com"}}
        assume = Encoded(policy_document([trust | {"Action": "sts:AssumeRole"}]))
        self._add("iam_role", label, name_prefix=_named(""), assume_role_policy=assume)
        allowed = Encoded(policy_document(allow_statements(statements)))
        self._add("iam_role_policy", label, role=Expr(f"aws_iam_role.{label}.id"), policy=allowed)

    def _add_function(self) -> None:
        plan, settings = self._plan, self._project.settings
        self._add(
            "lambda_function",
            "function",
            reasons.FUNCTION,
            function_name=_NAME,
            filename=_ARTIFACT,
            source_code_hash=Expr("filebase64sha256(var.artifact)"),
            handler=LAMBDA_HANDLER,
            runtime=f"python{settings.python_version}",
            architectures=[settings.arch],
            memory_size=settings.memory,
            timeout=plan.timeout,
            role=Expr("aws_iam_role.function.arn"),
            depends_on=[Expr("aws_iam_role_policy.function")],
            environment=Block(variables=plan.variables),
        )
        self._add("cloudwatch_log_group", "function", name=joined("/aws/lambda/", _NAME))
        logs = joined(Expr("aws_cloudwatch_log_group.function.arn"), ":*")
        statements = [*plan.statements, (["logs:CreateLogStream", "logs:PutLogEvents"], [logs])]
        if plan.is_fifo:
            statements.append((["sqs:SendMessage"], [plan.undelivered]))
        self._add_role("function", "lambda", statements)
        self._add(
            "lambda_function_event_invoke_config",
            "function",
            function_name=Ref("function", "name"),
            destination_config=Block(on_failure=Block(destination=plan.undelivered)),
        )

    def _add_mapping(self, label: str, mapping: Mapping) -> None:
        self._add(
            "lambda_event_source_mapping",
            label,
            reasons.MAPPINGS.get(mapping.kind, "") * (label != "queue"),
            function_name=Ref("function"),
            **_arguments(mapping.properties(label)),
        )

    def _add_queues(self) -> None:
        plan = self._plan
        suffix = ".fifo" * plan.is_fifo
        fifo = {"fifo_queue": True, "content_based_deduplication": True} if plan.is_fifo else {}
        redrive = {"deadLetterTargetArn": Ref("dlq"), "maxReceiveCount": plan.max_receives}
        self._add(
            "sqs_queue",
            "queue",
            reasons.QUEUE,
            name=joined(_NAME, suffix) if suffix else _NAME,
            **fifo,
            visibility_timeout_seconds=plan.visibility,
            message_retention_seconds=QUEUE_RETENTION,
            redrive_policy=Encoded(redrive),
            lifecycle=_PREVENT_DESTROY,
        )
        kept = {"message_retention_seconds": DLQ_RETENTION, "lifecycle": _PREVENT_DESTROY}
        self._add("sqs_queue", "dlq", reasons.DLQ, name=_named(f"dlq{suffix}"), **fifo, **kept)
        if plan.is_fifo:
            self._add("sqs_queue", "undelivered", name=_named("undelivered"), **kept)

    def _add_sources(self) -> None:
        resources = self._plan.resources
        if "bus" in resources:
            self._add("cloudwatch_event_bus", "bus", name=_NAME)
        if "topic" in resources:
            self._add("sns_topic", "topic", name=_NAME)
        if "bucket" in resources:
            self._add("s3_bucket", "bucket", bucket_prefix=_named(""))
            self._add(
                "s3_bucket_notification", "bucket", bucket=Ref("bucket", "name"), eventbridge=True
            )
        if "stream" in resources:
            mode = Block(stream_mode="ON_DEMAND")
            self._add(
                "kinesis_stream",
                "stream",
                name=_NAME,
                retention_period=168,
                stream_mode_details=mode,
                lifecycle=_PREVENT_DESTROY,
            )
        if "table" in resources:
            view = {"stream_enabled": True, "stream_view_type": "NEW_AND_OLD_IMAGES"}
            self._add(
                "dynamodb_table",
                "table",
                name=_NAME,
                **view,
                **_KEYED_BY_ID,
                lifecycle=_PREVENT_DESTROY,
            )
        if "dedupe" in resources:
            expiry = Block(attribute_name="expires_at", enabled=True)
            self._add(
                "dynamodb_table",
                "dedupe",
                reasons.STORE,
                name=_named("dedupe"),
                **_KEYED_BY_ID,
                ttl=expiry,
            )
        if "failed_batches" in resources:
            self._add(
                "s3_bucket",
                "failed_batches",
                reasons.FAILED_BATCHES,
                bucket_prefix=_named("failed-"),
            )
            self._add(
                "s3_bucket_notification",
                "failed_batches",
                bucket=Ref("failed_batches", "name"),
                depends_on=[Expr("aws_sns_topic_policy.alarm_topic")],
                topic=Block(topic_arn=Ref("alarm_topic"), events=["s3:ObjectCreated:*"]),
            )

    def _add_senders(self) -> None:
        plan = self._plan
        queues = ["queue", plan.undelivered.resource] if plan.rules or plan.topics else []
        allowed = [Expr(f"aws_sqs_queue_policy.{each}") for each in queues]
        for label, rule in plan.rules.items():
            self._add(
                "cloudwatch_event_rule",
                f"{label}_rule",
                reasons.RULE if rule.bus else reasons.BUCKET_RULE,
                name=_named(label),
                event_bus_name=rule.bus,
                event_pattern=Encoded(rule.pattern),
            )
            self._add(
                "cloudwatch_event_target",
                label,
                rule=Ref(f"{label}_rule", "name"),
                event_bus_name=rule.bus,
                arn=Ref("queue"),
                depends_on=allowed,
                dead_letter_config=Block(arn=plan.undelivered),
                sqs_target=Block(message_group_id=label) if plan.is_fifo else None,
            )
        for label, topic in plan.topics.items():
            self._add(
                "sns_topic_subscription",
                label,
                topic_arn=topic,
                region=topic.split(":")[3] if isinstance(topic, str) else None,
                protocol="sqs",
                endpoint=Ref("queue"),
                depends_on=allowed,
                redrive_policy=Encoded({"deadLetterTargetArn": plan.undelivered}),
            )
        for each in queues:
            url = Expr(f"aws_sqs_queue.{each}.url")
            self._add("sqs_queue_policy", each, queue_url=url, policy=Encoded(plan.senders_policy))

    def _add_jobs(self) -> None:
        plan = self._plan
        if plan.jobs:
            statements = [
                (["lambda:InvokeFunction"], [Ref("function")]),
                (["sqs:SendMessage"], [plan.undelivered]),
            ]
            self._add_role("scheduler", "scheduler", statements)
        for label, job in plan.jobs.items():
            self._add(
                "scheduler_schedule",
                label,
                name=_named(label),
                schedule_expression=job.expression,
                schedule_expression_timezone=job.zone,
                flexible_time_window=Block(mode="OFF"),
                target=Block(
                    arn=Ref("function"),
                    role_arn=Expr("aws_iam_role.scheduler.arn"),
                    input=job.input,
                    dead_letter_config=Block(arn=plan.undelivered),
                ),
            )

    def _add_alarms(self) -> None:
        topic, email = Ref("alarm_topic"), self._project.settings.alarm_email
        self._add(
            "sns_topic", "alarm_topic", "" if email else reasons.ALARMS, name=_named("alarms")
        )
        if email:
            self._add(
                "sns_topic_subscription", "email", topic_arn=topic, protocol="email", endpoint=email
            )
        if "failed_batches" in self._plan.resources:
            self.file.add("data", "aws_caller_identity", "this")
            self._add(
                "sns_topic_policy",
                "alarm_topic",
                arn=topic,
                policy=Encoded(self._plan.alarm_policy(_ACCOUNT)),
            )
        for label, alarm in self._plan.alarms.items():
            dimensions = {each["Name"]: each["Value"] for each in alarm.pop("Dimensions")}
            arguments = _arguments(alarm) | {"dimensions": dimensions}
            self._add("cloudwatch_metric_alarm", label, alarm_name=_named(label), **arguments)


def _named(label: str) -> Expr:
    return joined(_NAME, f"-{label}")


def _arguments(properties: dict[str, Any]) -> Block:
    """CloudFormation's properties as Terraform's: names in snake case, and objects as blocks."""

    def converted(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(converted, value))
        return _arguments(value) if isinstance(value, dict) else value

    return Block(
        (_RENAMED.get(key) or re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower(), converted(value))
        for key, value in properties.items()
    )


def _value(value: Any) -> Any:
    match value:
        case dict():
            return type(value)({key: _value(item) for key, item in value.items()})
        case list():
            return list(map(_value, value))
        case Encoded(inner):
            return Encoded(_value(inner))
        case Ref(resource, attribute, before, after):
            kind = _TYPES.get(resource, "aws_cloudwatch_event_rule")
            name = {"aws_lambda_function": "function_name", "aws_s3_bucket": "bucket"}.get(
                kind, "name"
            )
            field = {"name": name, "stream": "stream_arn"}.get(attribute, attribute)
            expression = _NAME if resource == "stack" else Expr(f"{kind}.{resource}.{field}")
            return joined(before, expression, after) if before or after else expression
    return value
