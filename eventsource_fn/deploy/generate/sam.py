"""The deployment on AWS as a SAM template, and the Makefile through which `sam build` builds it."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

from ..aws import APP_METADATA_KEY, LAMBDA_HANDLER
from ..project import Entry, Project, Settings
from . import reasons
from .aws_plan import DLQ_RETENTION, QUEUE_RETENTION, Mapping, Plan, Ref, allow_statements
from .text import NOTICE, Tagged, comment, yaml_of

MAKEFILE = "sam/Makefile"

_RETAINED = {"DeletionPolicy": "Retain", "UpdateReplacePolicy": "Retain"}
_KEYED_BY_ID = {
    "BillingMode": "PAY_PER_REQUEST",
    "AttributeDefinitions": [{"AttributeName": "id", "AttributeType": "S"}],
    "KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}],
}
_QUEUES = ("queue", "dlq", "undelivered")
_ACCOUNT = Tagged("Ref", "AWS::AccountId")


def files(project: Project, root: Path) -> dict[str, str]:
    recipe = makefile(project.slug, project.entry, project.settings, project.path)
    return {"template.yaml": str(_Template(project)), MAKEFILE: recipe}


def makefile(slug: str, entry: Entry, settings: Settings, path: str = ".") -> str:
    words = ["build", entry.reference, "--python-version", settings.python_version]
    words += ["--arch", settings.arch]
    # `build` imports the app, which may read its variables. A recipe cannot hold a line break,
    # so values that have one are left out.
    words += [f"--env={k}={v}" for k, v in settings.environment.items() if v.isprintable()]
    own = ".venv/bin/eventsource-fn"
    return (
        f"{comment(NOTICE)}{comment('`sam build` runs this in the folder of the template.')}"
        f"PROGRAM ?= $(if $(wildcard {path}/{own}),{own},eventsource-fn)\n\n"
        f"build-{_camel(slug)}Function:\n\t{f'cd {path} && ' * (path != '.')}"
        f'$(PROGRAM) {shlex.join(words).replace("$", "$$")} --output "$(ARTIFACTS_DIR)"\n'
    )


class _Template:
    def __init__(self, project: Project) -> None:
        self._project, self._plan = project, Plan(project)
        self._chunks: list[str] = []
        self._add_function()
        for label, mapping in self._plan.mappings.items():
            self._add_mapping(label, mapping)
        self._add_queues()
        self._add_sources()
        self._add_senders()
        self._add_alarms()

    def __str__(self) -> str:
        head = (
            'AWSTemplateFormatVersion: "2010-09-09"\nTransform: AWS::Serverless-2016-10-31\n'
            f"Description: {self._project.slug} on Lambda\n"
        )
        outputs = {
            f"{_camel(it)}Name": {"Value": self._value(Ref(it, "name"))}
            for it in self._plan.resources
            if it != "topic"
        }
        if "topic" in self._plan.resources:
            outputs["TopicArn"] = {"Value": self._value(Ref("topic"))}
        body = "\n".join(self._chunks)
        return f"{comment(NOTICE)}{head}\nResources:\n{body}\n{yaml_of({'Outputs': outputs})}"

    def _id(self, resource: str) -> str:
        """A resource that gets another id is replaced, so these must stay as they are."""
        is_named = resource in ("function", "queue", "dlq", "bus")
        own = {"dedupe": "DedupeTable"}.get(resource, _camel(resource))
        return _camel(self._project.slug) * is_named + own

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._value(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return list(map(self._value, value))
        if not isinstance(value, Ref):
            return value
        name = "AWS::StackName" if value.resource == "stack" else self._id(value.resource)
        if value.attribute == "name":
            name += ".QueueName" * (value.resource in _QUEUES)
        elif not value.resource.endswith("topic"):
            name += ".StreamArn" if value.attribute == "stream" else ".Arn"
        if not value.before and not value.after:
            return Tagged("GetAtt" if "." in name else "Ref", name)
        before, after = (it.replace("${", "${!") for it in (value.before, value.after))
        return Tagged("Sub", f"{before}${{{name}}}{after}")

    def _add(
        self, label: str, kind: str, why: str = "", extra: Any = None, /, **properties: Any
    ) -> None:
        resource = {
            "Type": f"AWS::{kind}",
            **(extra or {}),
            "Properties": self._value(properties) or None,
        }
        text = yaml_of({self._id(label): self._value(resource)}, "  ")
        self._chunks.append((comment(why, "  ") if why else "") + text)

    def _add_function(self) -> None:
        plan, settings = self._plan, self._project.settings
        schedules = {
            _camel(label): {
                "Type": "ScheduleV2",
                "Properties": {
                    "OmitName": True,  # or the schedules of two stacks would get the same name
                    "ScheduleExpression": job.expression,
                    "ScheduleExpressionTimezone": job.zone,
                    "Input": job.input,
                    "DeadLetterConfig": {"Arn": plan.undelivered},
                },
            }
            for label, job in plan.jobs.items()
        }
        on_failure = {"Type": "SQS", "Destination": plan.undelivered}
        metadata = {"BuildMethod": "makefile", "WorkingDirectory": "."}
        self._add(
            "function",
            "Serverless::Function",
            reasons.FUNCTION,
            {"Metadata": metadata | {APP_METADATA_KEY: self._project.app.name}},
            CodeUri=str(Path(MAKEFILE).parent),
            Handler=LAMBDA_HANDLER,
            Runtime=f"python{settings.python_version}",
            Architectures=[settings.arch],
            MemorySize=settings.memory,
            Timeout=plan.timeout,
            Environment={"Variables": plan.variables},
            EventInvokeConfig={"DestinationConfig": {"OnFailure": on_failure}},
            Policies=[{"Statement": allow_statements(plan.statements)}],
            Events=schedules or None,
        )

    def _add_mapping(self, label: str, mapping: Mapping) -> None:
        """Written out, because SAM's own events would let the function read every queue."""
        self._add(
            f"{label}_mapping",
            "Lambda::EventSourceMapping",
            reasons.MAPPINGS.get(mapping.kind, "") * (label != "queue"),
            FunctionName=Ref("function", "name"),
            **mapping.properties(label),
        )

    def _add_queues(self) -> None:
        plan = self._plan
        fifo = {"FifoQueue": True, "ContentBasedDeduplication": True} if plan.is_fifo else {}
        self._add(
            "queue",
            "SQS::Queue",
            reasons.QUEUE,
            _RETAINED,
            VisibilityTimeout=plan.visibility,
            MessageRetentionPeriod=QUEUE_RETENTION,
            RedrivePolicy={"deadLetterTargetArn": Ref("dlq"), "maxReceiveCount": plan.max_receives},
            **fifo,
        )
        self._add(
            "dlq",
            "SQS::Queue",
            reasons.DLQ,
            _RETAINED,
            MessageRetentionPeriod=DLQ_RETENTION,
            **fifo,
        )
        if plan.is_fifo:
            self._add(
                "undelivered", "SQS::Queue", "", _RETAINED, MessageRetentionPeriod=DLQ_RETENTION
            )

    def _add_sources(self) -> None:
        resources = self._plan.resources
        if "bus" in resources:
            self._add(
                "bus", "Events::EventBus", Name=Ref("stack", "name", after=f"-{self._project.slug}")
            )
        if "topic" in resources:
            self._add("topic", "SNS::Topic")
        if "bucket" in resources:
            notifications = {"EventBridgeConfiguration": {"EventBridgeEnabled": True}}
            self._add(
                "bucket", "S3::Bucket", "", _RETAINED, NotificationConfiguration=notifications
            )
        if "stream" in resources:
            mode = {"StreamMode": "ON_DEMAND"}
            self._add(
                "stream",
                "Kinesis::Stream",
                "",
                _RETAINED,
                StreamModeDetails=mode,
                RetentionPeriodHours=168,
            )
        if "table" in resources:
            view = {"StreamViewType": "NEW_AND_OLD_IMAGES"}
            self._add(
                "table", "DynamoDB::Table", "", _RETAINED, **_KEYED_BY_ID, StreamSpecification=view
            )
        if "dedupe" in resources:
            expiry = {"AttributeName": "expires_at", "Enabled": True}
            self._add(
                "dedupe",
                "DynamoDB::Table",
                reasons.STORE,
                **_KEYED_BY_ID,
                TimeToLiveSpecification=expiry,
            )
        if "failed_batches" in resources:
            topics = [{"Event": "s3:ObjectCreated:*", "Topic": Ref("alarm_topic")}]
            self._add(
                "failed_batches",
                "S3::Bucket",
                reasons.FAILED_BATCHES,
                _RETAINED | {"DependsOn": self._id("alarm_topic_policy")},
                NotificationConfiguration={"TopicConfigurations": topics},
            )

    def _add_senders(self) -> None:
        plan = self._plan
        for label, rule in plan.rules.items():
            target = {
                "Id": "Queue",
                "Arn": Ref("queue"),
                "DeadLetterConfig": {"Arn": plan.undelivered},
            }
            group = {"SqsParameters": {"MessageGroupId": label}} if plan.is_fifo else {}
            self._add(
                f"{label}_rule",
                "Events::Rule",
                reasons.RULE if rule.bus else reasons.BUCKET_RULE,
                EventBusName=rule.bus,
                EventPattern=rule.pattern,
                Targets=[target | group],
            )
        for label, topic in plan.topics.items():
            self._add(
                f"{label}_subscription",
                "SNS::Subscription",
                "",
                {"DependsOn": self._id("senders_policy")},
                TopicArn=topic,
                Region=topic.split(":")[3] if isinstance(topic, str) else None,
                Protocol="sqs",
                Endpoint=Ref("queue"),
                RedrivePolicy={"deadLetterTargetArn": plan.undelivered},
            )
        if plan.rules or plan.topics:
            queues = [Ref("queue"), plan.undelivered]
            self._add(
                "senders_policy",
                "SQS::QueuePolicy",
                Queues=[Tagged("Ref", self._id(each.resource)) for each in queues],
                PolicyDocument=plan.senders_policy,
            )

    def _add_alarms(self) -> None:
        email = self._project.settings.alarm_email
        subscribers = [{"Protocol": "email", "Endpoint": email}] if email else None
        self._add(
            "alarm_topic", "SNS::Topic", "" if email else reasons.ALARMS, Subscription=subscribers
        )
        if "failed_batches" in self._plan.resources:
            self._add(
                "alarm_topic_policy",
                "SNS::TopicPolicy",
                Topics=[Ref("alarm_topic")],
                PolicyDocument=self._plan.alarm_policy(_ACCOUNT),
            )
        for label, alarm in self._plan.alarms.items():
            self._add(f"{label}_alarm", "CloudWatch::Alarm", **alarm)


def _camel(label: str) -> str:
    return "".join(word.capitalize() for word in label.replace("-", "_").split("_"))
