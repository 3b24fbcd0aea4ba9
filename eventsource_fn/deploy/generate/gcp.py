"""A Cloud Run function behind a Pub/Sub push subscription, for Terraform."""

from __future__ import annotations

import json
import math
import re
from base64 import b64encode
from pathlib import Path
from typing import Any

from ...app.errors import ConfigurationError
from ...app.events import Tick, wire_name
from ...app.variables import DEAD_LETTERS, DEDUPE_STORE, EMIT_TO, TIMEOUT
from ..cron import plain_cron
from ..project import Project, slug_of, unique_names
from ..requirements import requirements_file
from . import reasons
from .hcl import Block, Expr, File, joined
from .trigger_specs import parse_triggers

_PROJECT, _REGION, _NAME = Expr("var.project"), Expr("var.region"), Expr("var.name")
_AFTER_APIS = [Expr("google_project_service.api")]
_PUBSUB_SERVICE_AGENT = joined(
    "serviceAccount:service-",
    Expr("data.google_project.this.number"),
    "@gcp-sa-pubsub.iam.gserviceaccount.com",
)
_APIS = (
    "artifactregistry cloudbuild cloudfunctions cloudresourcemanager iam logging monitoring "
    "pubsub run storage"
)
_NEVER_EXPIRES = {"message_retention_duration": "604800s", "expiration_policy": Block(ttl="")}
_PREVENT_DESTROY = Block(prevent_destroy=True)


def source_files(project: Project, root: Path) -> dict[str, str]:
    code = project.entry.code("from eventsource_fn.runtimes.gcp import http_function")
    return {
        "main.py": f"{code}\nmain = http_function(app)\n",
        "requirements.txt": requirements_file(project, root, ["gcp"]),
    }


def files(project: Project, root: Path) -> dict[str, str]:
    return {"main.tf": str(_Module(project).file)}


class _Module:
    def __init__(self, project: Project) -> None:
        self._project, self._app, self.file = project, project.app, File()
        if not re.fullmatch(r"[\w.~+-]+", self._app.name, re.ASCII):
            raise ConfigurationError(
                "Pub/Sub's names hold the app's, so that takes only letters, digits and ._-"
            )
        triggers = parse_triggers(project.settings.triggers, {"pubsub": ()}, "terraform-gcp")
        self._existing_topics = {
            slug_of(it.resource.rpartition("/")[2], 40): it.resource
            for it in triggers
            if it.resource
        }
        self._timeout = project.timeout_within(590, "a push subscription")
        self._makes_store = DEDUPE_STORE not in project.settings.variables
        self._add_project()
        self._add_function()
        self._add_topics()
        self._add_jobs()
        self._add_alert()

    def _add(self, kind: str, label: str, why: str = "", /, **body: Any) -> None:
        self.file.add("resource", f"google_{kind}", label, why=why, **body)

    def _add_project(self) -> None:
        file, text = self.file, Expr("string")
        provider = {"source": "hashicorp/google", "version": ">= 7.0"}
        file.add("terraform", required_providers=Block(google=provider))
        file.add("provider", "google", project=_PROJECT, region=_REGION)
        file.add("variable", "project", type=text)
        file.add("variable", "region", type=text, default="europe-west1")
        why = "Every name starts with this, so give each deployment in a project its own."
        file.add("variable", "name", why=why, type=text, default=self._project.slug)
        why = "As `eventsource-fn build --target gcp --output` has written it."
        file.add("variable", "artifact", why=why, type=text, default="build/gcp.zip")
        apis = (
            _APIS.split()
            + ["cloudscheduler"] * bool(self._app.jobs)
            + ["firestore"] * self._makes_store
        )
        self._add(
            "project_service",
            "api",
            "A new project has none of these turned on.",
            for_each=Expr(f"toset({json.dumps(sorted(apis))})"),
            service=joined(Expr("each.key"), ".googleapis.com"),
            disable_on_destroy=False,
        )
        file.add("data", "google_project", "this", depends_on=_AFTER_APIS)
        for label in ("run", "push", "build"):
            self._add(
                "service_account",
                label,
                account_id=joined(_NAME, f"-{label}"),
                depends_on=_AFTER_APIS,
            )
        self._grant(
            "project", "build", "cloudbuild.builds.builder", _member("build"), project=_PROJECT
        )

    def _grant(self, on: str, label: str, role: str, member: Expr, /, **place: Any) -> None:
        self._add(f"{on}_iam_member", label, **place, role=f"roles/{role}", member=member)

    def _add_function(self) -> None:
        settings, topic = self._project.settings, Expr("google_pubsub_topic.events.name")
        bus = joined("pubsub://", _PROJECT, "/", topic)
        variables: dict[str, Any] = {TIMEOUT: str(self._timeout), DEAD_LETTERS: bus}
        variables |= {EMIT_TO: bus} if self._app.may_emit else {}
        if self._makes_store:
            variables[DEDUPE_STORE] = self._add_store()
        self._add(
            "storage_bucket",
            "source",
            name=joined(_PROJECT, "-", _NAME, "-source"),
            location=_REGION,
            uniform_bucket_level_access=True,
            force_destroy=True,
            depends_on=_AFTER_APIS,
        )
        bucket = Expr("google_storage_bucket.source.name")
        name = joined(Expr("filesha256(var.artifact)"), ".zip")
        self._add(
            "storage_bucket_object", "source", bucket=bucket, name=name, source=Expr("var.artifact")
        )
        source = Block(bucket=bucket, object=Expr("google_storage_bucket_object.source.name"))
        self._add(
            "cloudfunctions2_function",
            "function",
            "Cloud Run's IAM lets only the subscription in.",
            name=_NAME,
            location=_REGION,
            depends_on=[Expr("google_project_iam_member.build")],
            build_config=Block(
                runtime=f"python{settings.python_version.replace('.', '')}",
                entry_point="main",
                service_account=Expr("google_service_account.build.id"),
                source=Block(storage_source=source),
            ),
            service_config=Block(
                available_memory=f"{settings.memory}Mi",
                timeout_seconds=self._timeout,
                service_account_email=Expr("google_service_account.run.email"),
                environment_variables=variables | settings.environment,
            ),
        )
        service = {
            "location": _REGION,
            "name": Expr("google_cloudfunctions2_function.function.name"),
        }
        self._grant("cloud_run_v2_service", "push", "run.invoker", _member("push"), **service)

    def _add_store(self) -> Expr:
        name = Expr("google_firestore_database.dedupe.name")
        self._add(
            "firestore_database",
            "dedupe",
            reasons.STORE,
            name=joined(_NAME, "-dedupe"),
            location_id=_REGION,
            type="FIRESTORE_NATIVE",
            depends_on=_AFTER_APIS,
        )
        expiry = {"field": "expires_at", "ttl_config": Block(), "index_config": Block()}
        self._add("firestore_field", "expiry", database=name, collection="dedupe", **expiry)
        only = joined('resource.name == "projects/', _PROJECT, "/databases/", name, '"')
        condition = Block(title="dedupe", expression=only)
        self._grant(
            "project",
            "dedupe",
            "datastore.user",
            _member("run"),
            project=_PROJECT,
            condition=condition,
        )
        return joined("firestore://", _PROJECT, "/dedupe?database=", name)

    def _add_topics(self) -> None:
        events, dlq = Expr("google_pubsub_topic.events.id"), Expr("google_pubsub_topic.dlq.id")
        dlq_name = joined(_NAME, f"-{self._app.name}-dlq")
        self._add("pubsub_topic", "events", name=_NAME, depends_on=_AFTER_APIS)
        self._add("pubsub_topic", "dlq", name=dlq_name, depends_on=_AFTER_APIS)
        why = "A topic with no subscription drops what it is sent."
        self._add(
            "pubsub_subscription",
            "dlq",
            why,
            name=dlq_name,
            topic=dlq,
            **_NEVER_EXPIRES,
            lifecycle=_PREVENT_DESTROY,
        )
        self._grant("pubsub_topic", "dead_letters", "pubsub.publisher", _member("run"), topic=dlq)
        self._grant(
            "pubsub_subscription",
            "dead_letters",
            "pubsub.viewer",
            _member("run"),
            subscription=Expr("google_pubsub_subscription.dlq.id"),
        )
        if self._app.may_emit:
            self._grant("pubsub_topic", "emits", "pubsub.publisher", _member("run"), topic=events)
        self._grant(
            "pubsub_topic", "forwarding", "pubsub.publisher", _PUBSUB_SERVICE_AGENT, topic=dlq
        )
        account = Expr("google_service_account.push.name")
        self._grant(
            "service_account",
            "token",
            "iam.serviceAccountTokenCreator",
            _PUBSUB_SERVICE_AGENT,
            service_account_id=account,
        )
        self._add_subscription("events", events, joined(_NAME, f"-{self._app.name}"))
        for label, topic in self._existing_topics.items():
            self._add_subscription(f"from-{label}", topic, joined(_NAME, f"-from-{label}"))

    def _add_subscription(self, label: str, topic: Expr | str, name: Expr) -> None:
        policy = self._app.policy
        if policy.most_retries > 90:
            raise ConfigurationError(
                "Pub/Sub delivers a message 100 times at most: lower max_retries"
            )
        first_wait = min(max(math.ceil(policy.retry_delay), 10), 600)
        for_outage = math.ceil(min(policy.outage_limit, 86_400) / first_wait)
        self._add(
            "pubsub_subscription",
            label,
            "Pub/Sub counts attempts only under a dead-letter policy. Its limit is above the "
            "app's, so that the function writes the dead letter itself, with its cause.",
            name=name,
            topic=topic,
            ack_deadline_seconds=self._timeout + 10,
            enable_message_ordering=self._app.ordered or None,
            **_NEVER_EXPIRES,
            retry_policy=Block(minimum_backoff=f"{first_wait}s", maximum_backoff="600s"),
            dead_letter_policy=Block(
                dead_letter_topic=Expr("google_pubsub_topic.dlq.id"),
                max_delivery_attempts=min(policy.most_retries + 5 + min(for_outage, 20), 100),
            ),
            push_config=Block(
                push_endpoint=Expr(
                    "google_cloudfunctions2_function.function.service_config[0].uri"
                ),
                oidc_token=Block(service_account_email=Expr("google_service_account.push.email")),
            ),
            lifecycle=_PREVENT_DESTROY,
        )
        subscription = Expr(f"google_pubsub_subscription.{label}.id")
        self._grant(
            "pubsub_subscription",
            label,
            "pubsub.subscriber",
            _PUBSUB_SERVICE_AGENT,
            subscription=subscription,
        )

    def _add_jobs(self) -> None:
        for job, label in unique_names(list(self._app.jobs), lambda it: slug_of(it, 40)).items():
            schedule, tick = self._app.schedules[job], {"event_type": wire_name(Tick), "job": job}
            self._add(
                "cloud_scheduler_job",
                label,
                "Through the topic, a tick gets its retries and its dead letter.",
                name=joined(_NAME, f"-{label}"),
                schedule=plain_cron(job, schedule, "Cloud Scheduler"),
                time_zone=schedule.timezone,
                retry_config=Block(retry_count=5),
                pubsub_target=Block(
                    topic_name=Expr("google_pubsub_topic.events.id"),
                    data=b64encode(json.dumps(tick).encode()).decode(),
                ),
            )

    def _add_alert(self) -> None:
        if email := self._project.settings.alarm_email:
            channel = {"type": "email", "labels": {"email_address": email}}
            self._add("monitoring_notification_channel", "email", depends_on=_AFTER_APIS, **channel)
        query = joined(
            'metric.type = "pubsub.googleapis.com/subscription/num_undelivered_messages" AND '
            'resource.type = "pubsub_subscription" AND resource.label.subscription_id = "',
            Expr("google_pubsub_subscription.dlq.name"),
            '"',
        )
        threshold = Block(
            filter=query, comparison="COMPARISON_GT", threshold_value=0, duration="0s"
        )
        self._add(
            "monitoring_alert_policy",
            "dead_letters",
            "Dead letters are kept for seven days.",
            display_name=joined(_NAME, " has dead letters"),
            combiner="OR",
            notification_channels=[Expr("google_monitoring_notification_channel.email.id")]
            if email
            else None,
            conditions=Block(display_name="The DLQ is not empty", condition_threshold=threshold),
        )


def _member(account: str) -> Expr:
    return Expr(f"google_service_account.{account}.member")
