"""The rules for each kind of trigger: each finds one way in which a template loses events."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...app.errors import ConfigurationError
from ...app.manifest import Manifest
from ...app.variables import DEAD_LETTERS, PARTIAL_BATCH
from ..template.functions import LATEST
from ..template.queues import Queue, queue_of
from ..template.triggers import Trigger
from ..template.values import dig, known, number, text_of
from .findings import Finding

Rule = Callable[[Manifest, Trigger], Iterator[Finding]]

_SETTINGS_THAT_GRANT_ACCESS = "RoleArn", "SqsSubscription"


def _input(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    for key in ("Input", "InputPath", "InputTransformer"):
        if dig(trigger.properties, key) not in (None, "$"):
            yield Finding(
                "unchecked",
                trigger.name,
                f"its {key} takes the envelope away, and with it the event's type and id",
                f"remove {key}: the function opens the envelope itself",
            )


def _partial_responses(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    try:
        declared = trigger.declared_partial()
    except ConfigurationError as error:
        yield Finding("loss", trigger.function.name, "the function cannot start", str(error))
        return
    kinds = {"kinesis", "dynamodb"} if trigger.kind == "stream" else {trigger.kind}
    if (named := sorted(kinds & declared)) and not trigger.reports_failures():
        yield Finding(
            "loss",
            trigger.name,
            f"{PARTIAL_BATCH} names {named[0]}, but this mapping does not read partial responses, "
            "so every failed record is taken as handled",
            "add FunctionResponseTypes: [ReportBatchItemFailures] to the mapping, "
            f"or take {named[0]} out of the variable",
        )


def _redrive(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    queue, attempts = queue_of(trigger), app.policy.most_retries + 1
    if queue.redrive_target is None:
        yield Finding(
            "loss",
            queue.name,
            "it has no redrive policy, so a message that keeps failing is deleted when it expires",
            f"add a RedrivePolicy with a DLQ and a maxReceiveCount of {attempts + 1} or more",
        )
        return
    if str(trigger.function.variable(DEAD_LETTERS)).partition("?")[0] == f"sqs://{queue.name}":
        problem = f"{DEAD_LETTERS} names the queue itself, so a failing message circles for ever"
        yield Finding("loss", queue.name, problem, "name its DLQ there")
    if queue.max_receives <= attempts:
        yield Finding(
            "loss",
            queue.name,
            f"maxReceiveCount is {queue.max_receives}, not above the app's {attempts} attempts, "
            "so messages are moved away before their retries, and with no cause",
            f"raise maxReceiveCount to {attempts + 1} or more",
        )
    dlq = Queue(trigger.function.template, queue.redrive_target, "the DLQ of its queue")
    if dlq.retention <= queue.retention and not dlq.is_fifo:
        yield Finding(
            "loss" if dlq.retention < queue.retention else "note",
            dlq.name,
            f"it keeps messages no longer than {queue.name}, and their age carries over, "
            "so an old one expires as it arrives",
            f"make its MessageRetentionPeriod longer than {queue.name}'s; the most is 1209600",
        )


def _visibility(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    queue = queue_of(trigger)
    timeout = trigger.function.timeout
    needed = 6 * timeout + trigger.number("MaximumBatchingWindowInSeconds", 0)
    if queue.visibility < needed:
        yield Finding(
            "loss",
            queue.name,
            f"VisibilityTimeout is {queue.visibility} s for a timeout of {timeout} s, so a running "
            "or throttled batch is delivered again and uses up its receives",
            f"raise VisibilityTimeout to {needed}: six timeouts and the batching window",
        )


def _on_failure(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    is_direct = not trigger.via_queue and not _uses_implicit_queue(trigger)
    if is_direct and not known(trigger.function.on_failure(trigger.qualifier), "its destination"):
        it = "it" if trigger.qualifier == LATEST else f"it as {trigger.qualifier}"
        yield Finding(
            "loss",
            trigger.function.name,
            f"{trigger.name} invokes {it} asynchronously, which has no on-failure destination, "
            "so an event is discarded after two retries",
            "add EventInvokeConfig.DestinationConfig.OnFailure, with an SQS queue",
        )


def _undeliverable(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    setting = "RedrivePolicy" if trigger.kind == "sns" else "DeadLetterConfig"
    if _uses_implicit_queue(trigger):
        yield Finding(
            "loss",
            trigger.name,
            "SqsSubscription makes a queue with no redrive policy, where failing messages expire",
            "write out the queue, its DLQ, the subscription and an SQS event",
        )
    elif not trigger.setting(setting):
        yield Finding(
            "loss",
            trigger.name,
            f"it has no {setting}, so an event that cannot be handed over is dropped",
            f"add a {setting} with an SQS queue",
        )


def _uses_implicit_queue(trigger: Trigger) -> bool:
    return not trigger.via_queue and bool(dig(trigger.properties, "SqsSubscription"))


def _starting_position(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    if trigger.setting("StartingPosition") == "LATEST":
        yield Finding(
            "loss",
            trigger.name,
            "it starts at LATEST, so records written while it is created or updated are skipped",
            "set StartingPosition: TRIM_HORIZON",
        )


def _expiry(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    failure = known(dig(trigger.properties, "DestinationConfig", "OnFailure"), "its destination")
    destination = dig(failure, "Destination")
    fix = "set DestinationConfig.OnFailure to an S3 bucket, and a finite MaximumRetryAttempts"
    if not destination:
        problem = "it has no on-failure destination, so a failing record is discarded in the end"
        yield Finding("loss", trigger.name, problem, fix)
        return
    # With a destination, Kafka's mapping stops after ten retries by itself.
    retries = trigger.number("MaximumRetryAttempts", 10 if trigger.kind == "kafka" else -1)
    if retries < 0 and trigger.number("MaximumRecordAgeInSeconds", -1) < 0:
        problem = "it retries without limit, so records behind a failing one expire unhandled"
        yield Finding("loss", trigger.name, problem, fix)
    target = known(dig(failure, "Type") or destination, "its destination")
    if trigger.function.template.service_of(target) in ("sqs", "sns"):
        problem = "SQS and SNS are sent only a failed record's position, and the record expires"
        yield Finding("loss", trigger.name, problem, fix)


def _windows(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    if number(dig(trigger.properties, "TumblingWindowInSeconds"), "its tumbling window", 0):
        problem = "tumbling windows are not supported, so every batch fails"
        yield Finding("loss", trigger.name, problem, "remove TumblingWindowInSeconds")


def _broker_dead_letters(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    if not known(trigger.function.variable(DEAD_LETTERS), DEAD_LETTERS):
        yield Finding(
            "unchecked",
            trigger.name,
            "only the broker's own dead-letter exchange could catch a message that keeps failing",
            f"set {DEAD_LETTERS}, or make sure that the queue has one",
        )


def _filters(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    if dig(trigger.properties, "FilterCriteria"):
        problem = "its FilterCriteria discard every record that does not match, malformed ones too"
        yield Finding("note", trigger.name, problem, "use app.ignore() for the types to leave out")


def _disabled(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    for key, off in (("Enabled", "false"), ("State", "DISABLED")):
        if text_of(trigger.setting(key)) == off:
            problem = f"it has {key}: {off}, so its events are dropped, or expire unread"
            yield Finding("loss", trigger.name, problem, f"remove {key}")


def _may_send(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    """A service sends to a queue under the queue's own policy, unless it is given a role."""
    # With the shorthand SqsSubscription, SAM writes the policy.
    if not trigger.via_queue or any(
        dig(trigger.properties, it) for it in _SETTINGS_THAT_GRANT_ACCESS
    ):
        return
    target = dig(trigger.properties, "Arn") or dig(trigger.properties, "Endpoint")
    queue = Queue(trigger.function.template, target)
    service = f"{'sns' if trigger.kind == 'sns' else 'events'}.amazonaws.com"
    if not queue.lets_send(service):
        problem = f"no policy of {queue.name} lets {service} send to it, so nothing arrives"
        fix = "add an AWS::SQS::QueuePolicy that does, unless another stack has one"
        yield Finding("unchecked", trigger.name, problem, fix)
    if queue.uses_the_aws_managed_key:
        problem = f"{service} cannot use the key alias/aws/sqs, so nothing arrives"
        yield Finding("loss", queue.name, problem, "use SqsManagedSseEnabled, or your own key")


def _unsupported(app: Manifest, trigger: Trigger) -> Iterator[Finding]:
    problem = "this kind of trigger is not supported, or the template does not tell what it is"
    yield Finding("unchecked", trigger.name, problem, "look at it by hand")


_MAPPED: list[Rule] = [_disabled, _filters]
_STREAM: list[Rule] = [_partial_responses, _starting_position, _expiry, _windows, *_MAPPED]
_PUSHED: list[Rule] = [_on_failure, _undeliverable, _may_send]
RULES: dict[str, list[Rule]] = {
    "sqs": [_partial_responses, _redrive, _visibility, *_MAPPED],
    **dict.fromkeys(("kinesis", "dynamodb", "kafka", "stream"), _STREAM),
    **dict.fromkeys(("sns", "schedule"), _PUSHED),
    "rule": [*_PUSHED, _input, _disabled],
    "s3": [_on_failure],
    "permission": [_on_failure],
    "mq": [_broker_dead_letters, *_MAPPED],
    "other": [_unsupported],
}
