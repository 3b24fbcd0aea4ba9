"""An image, and the manifests that run it as workers and CronJobs."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ...app.variables import BROKER, DEDUPE_STORE, EMIT_TO, LOG_FORMAT
from ..cron import plain_cron
from ..project import Project, slug_of, unique_names
from ..requirements import project_requirements, requirements_file
from .text import NOTICE, comment, yaml_of

_BROKER_EXTRAS = {"redis", "rabbitmq", "kafka", "aws", "gcp"}
_CONTEXT = "build/image"
_STORE_KEY = "dedupe-store"  # in the Secret
_PORT = 8080
_GRACE_SECONDS = (
    25 + 20
)  # for running handlers, and then to hand messages back and exit the lifespan
_SECURITY_CONTEXT = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def source_files(project: Project, root: Path) -> dict[str, str]:
    is_named = project_requirements(project, root)[1] & _BROKER_EXTRAS
    extras = () if is_named else ("redis", "rabbitmq", "kafka")
    return {"requirements.txt": requirements_file(project, root, extras, with_cli=True)}


def files(project: Project, root: Path) -> dict[str, str]:
    documents = [_deployment(project), *_cron_jobs(project)]
    documents += [_scaled_object(project)] if project.settings.keda else []
    manifests = "---\n".join(map(yaml_of, documents))
    return {
        "Dockerfile": _dockerfile(project),
        "kubernetes.yaml": f"{comment(NOTICE)}{_secret_instructions(project)}{manifests}",
    }


def _needs_store(project: Project) -> bool:
    """Whether `dedupe` needs a store that the settings do not name."""
    return bool(project.app.dedupe_handlers) and DEDUPE_STORE not in project.settings.variables


def _secret_instructions(project: Project) -> str:
    command = f"# First: kubectl create secret generic {project.slug} --from-literal=broker=URL"
    store = f"--from-literal={_STORE_KEY}=URL"
    if not _needs_store(project):
        return f"{command}\n"
    if project.app.jobs:  # A CronJob reads from no broker, so it has no default store.
        return f"{command} {store}\n"
    return f"{command}\n# Unless the broker is Redis, add {store} for dedupe.\n"


def _from_secret(project: Project, variable: str, key: str, **options: bool) -> dict[str, Any]:
    reference = {"name": project.slug, "key": key, **options}
    return {"name": variable, "valueFrom": {"secretKeyRef": reference}}


def _dockerfile(project: Project) -> str:
    lines = [
        f"# First: eventsource-fn build APP --target kubernetes --output {_CONTEXT}",
        f"# Then:  docker build --file Dockerfile --tag {project.slug} {_CONTEXT}",
        f"FROM python:{project.settings.python_version}-slim",
        "WORKDIR /app",
        "COPY requirements.txt .",
        "RUN pip install --no-cache-dir -r requirements.txt",
        "COPY . .",
        "RUN python -m compileall -q . || true",
        "USER 65534",
        'ENTRYPOINT ["python", "-m", "eventsource_fn"]',
        f"CMD {json.dumps(['worker', project.entry.reference])}",
    ]
    return comment(NOTICE) + "\n".join(lines) + "\n"


def _container(
    project: Project, name: str, arguments: list[str], secrets: list[dict[str, Any]]
) -> Any:
    settings = project.settings
    plain = {LOG_FORMAT: "json"} | settings.environment
    variables: list[dict[str, Any]] = [{"name": k, "value": _escaped(v)} for k, v in plain.items()]
    variables += [each for each in secrets if each["name"] not in plain]
    memory = {"memory": f"{settings.memory}Mi"}
    return {
        "name": name,
        "image": settings.image or project.slug,
        "args": list(map(_escaped, arguments)),
        "env": variables,
        "resources": {"requests": {"cpu": "250m", **memory}, "limits": memory},
        "securityContext": _SECURITY_CONTEXT,
    }


def _deployment(project: Project) -> dict[str, Any]:
    labels = {"app.kubernetes.io/name": project.slug, "app.kubernetes.io/component": "worker"}
    arguments = ["worker", project.entry.reference, "--health", f"0.0.0.0:{_PORT}", "--no-jobs"]
    secrets = [_from_secret(project, BROKER, "broker")]
    if _needs_store(project):  # Optional, since a worker on Redis uses its broker as the store.
        secrets.append(_from_secret(project, DEDUPE_STORE, _STORE_KEY, optional=True))
    container = _container(project, "worker", arguments, secrets)
    container["ports"] = [{"name": "health", "containerPort": _PORT}]
    # Nothing listens until the app has been imported, so the startup probe allows five minutes.
    for probe, path, failures in (
        ("startup", "livez", 60),
        ("liveness", "livez", 3),
        ("readiness", "readyz", 2),
    ):
        container[f"{probe}Probe"] = {
            "httpGet": {"path": f"/{path}", "port": "health"},
            "periodSeconds": 5,
            "timeoutSeconds": 4,
            "failureThreshold": failures,
        }
    scraped = {"prometheus.io/scrape": "true", "prometheus.io/port": str(_PORT)}
    template = {
        "metadata": {"labels": labels, "annotations": scraped},
        "spec": {"terminationGracePeriodSeconds": _GRACE_SECONDS, "containers": [container]},
    }
    replicas = {} if project.settings.keda else {"replicas": 2}
    spec = replicas | {"selector": {"matchLabels": labels}, "template": template}
    return _manifest("apps/v1", "Deployment", project.slug, spec)


def _cron_jobs(project: Project) -> list[dict[str, Any]]:
    app, manifests = project.app, []
    for job, label in unique_names(list(app.jobs), lambda it: slug_of(it, 28)).items():
        secrets = [_from_secret(project, EMIT_TO, "broker")] if app.jobs[job].may_emit else []
        if _needs_store(project):
            secrets.append(_from_secret(project, DEDUPE_STORE, _STORE_KEY))
        container = _container(
            project, "job", ["invoke", project.entry.reference, f"--job={job}"], secrets
        )
        pod = {"spec": {"restartPolicy": "Never", "containers": [container]}}
        spec = {
            "schedule": plain_cron(job, app.schedules[job], "Kubernetes"),
            "timeZone": app.schedules[job].timezone,
            "concurrencyPolicy": "Forbid",
            "jobTemplate": {
                "spec": {"backoffLimit": app.policy.of(job).max_retries, "template": pod}
            },
        }
        manifests.append(_manifest("batch/v1", "CronJob", f"{project.slug}-{label}", spec))
    return manifests


def _scaled_object(project: Project) -> dict[str, Any]:
    """Scales on the workers' backlog metric. That suits every broker, but needs one worker up."""
    query = f"max(eventsource_backlog{{app={json.dumps(project.app.name, ensure_ascii=False)}}})"
    metadata = {"serverAddress": project.settings.keda, "query": query, "threshold": "1000"}
    spec = {
        "scaleTargetRef": {"name": project.slug},
        "minReplicaCount": 1,
        "maxReplicaCount": 2 if project.app.ordered else 10,  # If ordered, one works at a time.
        "triggers": [{"type": "prometheus", "metadata": metadata}],
    }
    return _manifest("keda.sh/v1alpha1", "ScaledObject", project.slug, spec)


def _manifest(version: str, kind: str, name: str, spec: Any) -> dict[str, Any]:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _escaped(value: str) -> str:
    """Kubernetes would expand `$(NAME)`, and reads `$$` as `$`."""
    return value.replace("$", "$$") if re.search(r"\$[$(]", value) else value
