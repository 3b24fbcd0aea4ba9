"""The one deployment on AWS that both SAM and Terraform get, with every decision made.

Where both take the same properties, they are given here under CloudFormation's names.
"""

from __future__ import annotations

import json
import math
import re
from typing import Any

import msgspec

from ...app.errors import ConfigurationError
from ...app.ids import derived_id
from ...app.routes import ANY_TYPE
from ...app.variables import DEAD_LETTERS, DEDUPE_STORE, EMIT_TO, PARTIAL_BATCH
from ..aws import S3_TYPES, actions_for, bus_types, tick_input
from ..cron import to_aws
from ..project import Project, slug_of, unique_names
from .trigger_specs import TriggerSpec, parse_triggers

DLQ_RETENTION, QUEUE_RETENTION = 14 * 86_400, 7 * 86_400

_OPTIONS = {
    **dict.fromkeys(("sqs", "eventbridge", "sns", "s3", "kinesis", "dynamodb"), ()),
    "msk": ("topic",),
    "mq": ("queue", "secret"),
}
_ARNS = {
    "sqs": r"sqs:[\w-]+:\d{12}:[\w.-]+",
    "eventbridge": r"events:[\w-]+:\d{12}:event-bus/[\w./-]+",
    "sns": r"sns:[\w-]+:\d{12}:[\w-]+",
    "s3": r"s3:::[\w.-]+",
    "kinesis": r"kinesis:[\w-]+:\d{12}:stream/[\w.-]+",
    "dynamodb": r"dynamodb:[\w-]+:\d{12}:table/[\w.-]+/stream/[\w:.-]+",
    "msk": r"kafka:[\w-]+:\d{12}:cluster/[\w-]+/[\w-]+",
    "mq": r"mq:[\w-]+:\d{12}:broker:[\w:.~-]+",
}
# What Lambda's own pollers do under the function's role.
_POLLER_ACTIONS = {
    "sqs": "sqs:DeleteMessage sqs:GetQueueAttributes sqs:ReceiveMessage",
    "kinesis": "kinesis:DescribeStream kinesis:DescribeStreamSummary kinesis:GetRecords "
    "kinesis:GetShardIterator kinesis:ListShards",
    "dynamodb": "dynamodb:DescribeStream dynamodb:GetRecords dynamodb:GetShardIterator",
    "msk": "kafka:DescribeCluster kafka:DescribeClusterV2 kafka:GetBootstrapBrokers "
    "kafka-cluster:AlterGroup kafka-cluster:Connect kafka-cluster:DescribeGroup "
    "kafka-cluster:DescribeClusterDynamicConfiguration kafka-cluster:DescribeTopic "
    "kafka-cluster:ReadData",
    "mq": "mq:DescribeBroker secretsmanager:GetSecretValue",
}
_VPC_ACTIONS = (
    "ec2:CreateNetworkInterface ec2:DeleteNetworkInterface ec2:DescribeNetworkInterfaces "
    "ec2:DescribeSecurityGroups ec2:DescribeSubnets ec2:DescribeVpcs"
)
_RESERVED = (
    "AWS_(DEFAULT_)?REGION|AWS_ACCESS_KEY(_ID)?|AWS_SECRET_ACCESS_KEY|AWS_SESSION_TOKEN|"
    "AWS_EXECUTION_ENV|AWS_LAMBDA_(FUNCTION_.*|LOG_(GROUP|STREAM)_NAME|RUNTIME_API|"
    "INITIALIZATION_TYPE)|LAMBDA_(TASK_ROOT|RUNTIME_DIR)"
)
_PATTERN_BYTES = 1_800  # EventBridge takes 2,048.


class Ref(msgspec.Struct, frozen=True):
    """A reference to an attribute of one of the stack's resources, with any text around it."""

    resource: str  # one of `Plan.resources`, or "stack" for the stack's own name
    attribute: str = "arn"  # or "name", or "stream"
    before: str = ""
    after: str = ""


Value = str | Ref


class Mapping(msgspec.Struct, frozen=True):
    kind: str
    source: Value
    options: dict[str, str] = {}

    @property
    def is_stream(self) -> bool:
        return self.kind in ("kinesis", "dynamodb", "msk")

    @property
    def reports_failures(self) -> bool:
        """Amazon MQ has no partial responses."""
        return self.kind != "mq"

    def properties(self, label: str) -> dict[str, Any]:
        found: dict[str, Any] = {
            "EventSourceArn": self.source,
            "BatchSize": 100 if self.is_stream else 10,
        }
        if self.reports_failures:
            found["FunctionResponseTypes"] = ["ReportBatchItemFailures"]
        if self.is_stream:
            found["StartingPosition"] = "TRIM_HORIZON"
            found["BisectBatchOnFunctionError"] = True
            found["MaximumRetryAttempts"] = 10
            found["DestinationConfig"] = {"OnFailure": {"Destination": Ref("failed_batches")}}
        if self.kind == "msk":
            group = Ref("stack", "name", after=f"-{label}")
            found["Topics"] = [self.options["topic"]]
            found["AmazonManagedKafkaEventSourceConfig"] = {"ConsumerGroupId": group}
            found["ProvisionedPollerConfig"] = {"MinimumPollers": 1, "MaximumPollers": 2}
        elif self.kind == "mq":
            login = {"Type": "BASIC_AUTH", "URI": self.options["secret"]}
            found["Queues"] = [self.options["queue"]]
            found["SourceAccessConfigurations"] = [login]
        return found


class Rule(msgspec.Struct, frozen=True):
    bus: Value | None  # None is the account's default bus
    pattern: dict[str, Any]


class Job(msgspec.Struct, frozen=True):
    expression: str
    zone: str
    input: str


class Plan:
    """Whatever pushes events sends them to the queue. There they get the app's own retries, and a
    dead letter has somewhere to be replayed to. Only ticks invoke the function directly.
    """

    def __init__(self, project: Project) -> None:
        self._app, settings = project.app, project.settings
        triggers = parse_triggers(settings.triggers, _OPTIONS, "AWS")
        has_mq = any(each.kind == "mq" for each in triggers)
        self.timeout = project.timeout_within(840 if has_mq else 900, "Lambda")
        self.visibility = 6 * self.timeout
        self.is_fifo = self._app.ordered
        self.max_receives = self._max_receives()
        self.resources = ["function", "queue", "dlq"]
        # Only a standard queue can take what Lambda, SNS or EventBridge could not deliver.
        self.undelivered = self._add_resource("undelivered") if self.is_fifo else Ref("dlq")
        self.mappings = {"queue": Mapping("sqs", Ref("queue"))}
        self.rules: dict[str, Rule] = {}
        self.topics: dict[str, Value] = {}
        self._buses: list[Value] = []
        for trigger in triggers:
            self._add(trigger)
        self.variables = self._variables(settings.environment)
        self._add_rules()
        self.statements = self._statements()
        self.statements += [(it.actions, [*it.resources]) for it in settings.permissions]
        names = unique_names(
            list(self._app.schedules), lambda it: slug_of(it, 30).replace("-", "_")
        )
        self.jobs = {label: self._job(name) for name, label in names.items()}

    @property
    def alarms(self) -> dict[str, dict[str, Any]]:
        depth = "ApproximateNumberOfMessagesVisible"
        alarms = {
            "dead_letters": _alarm(
                "There are dead letters: see `eventsource-fn dlq list`.", "dlq", depth
            ),
            "backlog": _alarm(
                "An event has waited for an hour, and expires after seven days.",
                "queue",
                "ApproximateAgeOfOldestMessage",
                threshold=3600,
            ),
            "destination": _alarm(
                "Lambda could not write a failed event to its destination.",
                "function",
                "DestinationDeliveryFailures",
                statistic="Sum",
            ),
        }
        if self.is_fifo:
            why = "Events or ticks could not be delivered."
            alarms["undelivered"] = _alarm(why, "undelivered", depth)
        return alarms

    @property
    def senders_policy(self) -> dict[str, Any]:
        """The policy of the queue and the DLQ: only this stack's rules and topics may send."""
        rules: list[Value] = [Ref(f"{label}_rule") for label in self.rules]
        statements = [
            _service_statement(
                [f"{service}.amazonaws.com"],
                "sqs:SendMessage",
                "*",
                "ArnEquals",
                {"aws:SourceArn": arns},
            )
            for service, arns in (("events", rules), ("sns", list(self.topics.values())))
            if arns
        ]
        return policy_document(statements)

    def alarm_policy(self, account: object) -> dict[str, Any]:
        services = ["cloudwatch.amazonaws.com", "s3.amazonaws.com"]
        condition = {"aws:SourceAccount": account}
        statement = _service_statement(
            services, "sns:Publish", Ref("alarm_topic"), "StringEquals", condition
        )
        return policy_document([statement])

    def _max_receives(self) -> int:
        """More than the app's attempts, with room for the redeliveries during an outage."""
        policy = self._app.policy
        attempts = policy.most_retries + 1
        longest_wait = max([self.visibility, *policy.delays()])
        if attempts > 990 or attempts * longest_wait > QUEUE_RETENTION:
            raise ConfigurationError(
                f"{attempts} attempts, up to {longest_wait:g} s apart, outlast a queue: lower "
                "max_retries or retry_delay"
            )
        for_outage = min(policy.outage_limit, QUEUE_RETENTION / 2) / self.visibility
        return min(attempts + math.ceil(for_outage) + 1, 1000)

    def _add_resource(self, resource: str, attribute: str = "arn", before: str = "") -> Ref:
        if resource not in self.resources:
            self.resources.append(resource)
        return Ref(resource, attribute, before)

    def _add(self, trigger: TriggerSpec) -> None:
        kind, arn = trigger.kind, trigger.resource
        if (arn or kind in ("msk", "mq")) and not re.fullmatch(rf"arn:[\w-]+:{_ARNS[kind]}", arn):
            what = {"dynamodb": "table's stream", "sns": "standard topic"}.get(kind, "resource")
            raise ConfigurationError(
                f"the trigger {kind} takes the ARN of an existing {what}, as {kind}=arn:..."
            )
        if self.is_fifo and kind == "sns":
            raise ConfigurationError(
                "ordered=True needs a FIFO queue, which a standard SNS topic cannot feed"
            )
        # A name that does not depend on the others, so that adding a trigger replaces no mapping.
        # Any change to this text would replace the mappings of every deployed stack.
        text = f"Trigger(kind={kind!r}, resource={arn!r}, options={trigger.options!r})"
        label = f"{kind}_{derived_id(text)[:6]}" if arn else kind
        if kind == "eventbridge":
            self._buses.append(arn or self._add_resource("bus"))
        elif kind == "sns":
            self.topics[label] = arn or self._add_resource("topic")
        elif kind == "s3":
            self._add_bucket(label, arn)
        elif kind == "kinesis":
            self.mappings[label] = Mapping(kind, arn or self._add_resource("stream"))
        elif kind == "dynamodb":
            self.mappings[label] = Mapping(kind, arn or self._add_resource("table", "stream"))
        elif kind == "msk":
            self.mappings[label] = Mapping(kind, arn, {"topic": "events.stream"} | trigger.options)
        elif kind == "mq":
            if not trigger.options.get("secret", "").startswith("arn:"):
                raise ConfigurationError(
                    "mq needs its login in Secrets Manager: add ?secret=arn:..."
                )
            queue = {"queue": f"events.{self._app.name}"}
            self.mappings[label] = Mapping(kind, arn, queue | trigger.options)
        elif arn:
            self.mappings[label] = Mapping(kind, arn)
        if any(each.is_stream for each in self.mappings.values()):
            self._add_resource("failed_batches")

    def _add_bucket(self, label: str, arn: str) -> None:
        """Through EventBridge, the one way that works for an existing bucket too."""
        handled = self._app.handled_types
        types = [it for it, alias in S3_TYPES.items() if handled & {it, alias, ANY_TYPE}]
        if not types:
            raise ConfigurationError(
                "the trigger s3 needs a handler of S3ObjectCreated or S3ObjectRemoved"
            )
        name = arn.rpartition(":")[2] or self._add_resource("bucket", "name")
        pattern = {
            "source": ["aws.s3"],
            "detail-type": types,
            "detail": {"bucket": {"name": [name]}},
        }
        self.rules[label] = Rule(None, pattern)

    def _variables(self, configured: dict[str, str]) -> dict[str, Value]:
        partial = [it.kind for it in self.mappings.values() if it.reports_failures]
        kinds = {"kafka" if kind == "msk" else kind for kind in partial}
        if taken := sorted(configured.keys() & {PARTIAL_BATCH, DEAD_LETTERS}):
            raise ConfigurationError(f"{taken[0]} has to agree with the rest, so generate sets it")
        if reserved := [name for name in configured if re.fullmatch(_RESERVED, name)]:
            raise ConfigurationError(f"Lambda sets {reserved[0]} itself, and refuses another value")
        derived: dict[str, Value] = {
            PARTIAL_BATCH: ",".join(sorted(kinds)),
            DEAD_LETTERS: Ref("dlq", "name", "sqs://"),
        }
        if self._app.may_emit and EMIT_TO not in configured:
            self._buses = self._buses or [self._add_resource("bus")]
            bus = self._buses[0]
            is_own = isinstance(bus, Ref)
            derived[EMIT_TO] = (
                Ref("bus", "name", "eventbridge://") if is_own else f"eventbridge://{bus}"
            )
        if DEDUPE_STORE not in configured:
            # It holds progress too, but a new label would replace the table of a deployed stack.
            derived[DEDUPE_STORE] = self._add_resource("dedupe", "name", "dynamodb://")
        return derived | configured

    def _add_rules(self) -> None:
        """Rules for the handled types on each bus, so the app also gets what it emits."""
        chunks: list[list[str]] = []
        for name in bus_types(self._app):
            if not chunks or len(json.dumps([*chunks[-1], name])) > _PATTERN_BYTES:
                chunks.append([])
            chunks[-1].append(name)
        patterns: list[dict[str, Any]] = [{"detail-type": each} for each in chunks]
        if ANY_TYPE in self._app.handled_types:
            patterns = [{"source": [{"prefix": ""}]}]
        for bus in self._buses:
            label = "bus" if isinstance(bus, Ref) else f"bus_{derived_id(bus)[:6]}"
            for number, pattern in enumerate(patterns, 1):
                named = Ref("bus", "name") if isinstance(bus, Ref) else bus
                self.rules[label + f"_{number}" * (number > 1)] = Rule(named, pattern)

    def _statements(self) -> list[tuple[list[str], list[Value]]]:
        """What the function's role allows, as pairs of actions and resources."""
        found: list[tuple[list[str], list[Value]]] = []
        for name in (DEAD_LETTERS, EMIT_TO, DEDUPE_STORE):
            url = self.variables.get(name, "")
            scheme, _, location = (url.before if isinstance(url, Ref) else url).partition("://")
            if actions := actions_for(scheme):
                arn = Ref(url.resource) if isinstance(url, Ref) else _arn_in(scheme, location)
                found.append((actions, [arn]))
        for mapping in self.mappings.values():
            actions, resources = _POLLER_ACTIONS[mapping.kind].split(), [mapping.source]
            if mapping.kind == "sqs":
                actions = ["sqs:ChangeMessageVisibility", *actions]
            elif mapping.kind == "msk":
                cluster = str(mapping.source)
                resources.append(
                    f"{cluster.replace(':cluster/', ':topic/')}/{mapping.options['topic']}"
                )
                resources.append(
                    Ref("stack", "name", f"{cluster.replace(':cluster/', ':group/')}/", "-*")
                )
            elif mapping.kind == "mq":
                resources.append(mapping.options["secret"])
            found.append((actions, resources))
        if any(each.kind in ("msk", "mq") for each in self.mappings.values()):
            found.append((_VPC_ACTIONS.split(), ["*"]))  # These take no narrower resource.
        if "failed_batches" in self.resources:
            bucket: list[Value] = [Ref("failed_batches"), Ref("failed_batches", after="/*")]
            found.append((["s3:ListBucket", "s3:PutObject"], bucket))
        return found

    def _job(self, name: str) -> Job:
        schedule = self._app.schedules[name]
        if not (expression := to_aws(schedule.fields())):
            raise ConfigurationError(f"AWS has no form for '{schedule.cron}', the cron of {name}")
        return Job(expression, schedule.timezone, tick_input(name))


def _alarm(
    why: str, resource: str, metric: str, statistic: str = "Maximum", threshold: int = 0
) -> dict[str, Any]:
    """The properties of an alarm on a metric of the function or of a queue."""
    service, dimension = ("Lambda", "Function") if resource == "function" else ("SQS", "Queue")
    return {
        "AlarmDescription": why,
        "Namespace": f"AWS/{service}",
        "MetricName": metric,
        "Dimensions": [{"Name": f"{dimension}Name", "Value": Ref(resource, "name")}],
        "Statistic": statistic,
        "Period": 60,
        "EvaluationPeriods": 1,
        "Threshold": threshold,
        "ComparisonOperator": "GreaterThanThreshold",
        "TreatMissingData": "notBreaching",
        "AlarmActions": [Ref("alarm_topic")],
    }


def policy_document(statements: list[dict[str, Any]]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": statements}


def allow_statements(grants: list[Any]) -> list[dict[str, Any]]:
    """A statement for each pair of actions and resources."""
    return [{"Effect": "Allow", "Action": a, "Resource": r} for a, r in grants]


def _service_statement(
    services: list[str], action: str, resource: Value, test: str, condition: dict[str, Any]
) -> dict[str, Any]:
    return {
        "Effect": "Allow",
        "Principal": {"Service": services},
        "Action": action,
        "Resource": resource,
        "Condition": {test: condition},
    }


def _arn_in(scheme: str, location: str) -> str:
    location = location.partition("?")[0].rpartition("@")[2]
    service, kind = {"eventbridge": ("events", "event-bus/"), "dynamodb": (scheme, "table/")}.get(
        scheme, (scheme, "")
    )
    return location if location.startswith("arn:") else f"arn:aws:{service}:*:*:{kind}{location}"
