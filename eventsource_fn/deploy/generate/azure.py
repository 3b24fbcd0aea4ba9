"""The files of an Azure function app."""

from __future__ import annotations

import json
import math
from pathlib import Path

from ...app.errors import ConfigurationError
from ...app.variables import DEAD_LETTERS, DEDUPE_STORE, EMIT_TO, TIMEOUT
from ..project import Project
from ..requirements import requirements_file
from .text import NOTICE, comment
from .trigger_specs import TriggerSpec, parse_triggers

# The names of the application settings that hold each service's connection.
_STORAGE, _SERVICE_BUS, _EVENT_HUBS = "AzureWebJobsStorage", "SERVICE_BUS", "EVENT_HUBS"
_OPTIONS = {"storagequeue": (), "servicebus": ("subscription",), "eventhubs": ()}


def files(project: Project, root: Path) -> dict[str, str]:
    triggers = parse_triggers(project.settings.triggers, _OPTIONS, "azure")
    if not any(each.kind == "storagequeue" for each in triggers):
        triggers.append(TriggerSpec("storagequeue", "", {}))  # to replay dead letters to
    timeout = project.timeout_within(600, "Azure's consumption plan")
    return {
        "function_app.py": _function_app(project, triggers, timeout),
        "host.json": json.dumps(_host(project, timeout), indent=2) + "\n",
    }


def source_files(project: Project, root: Path) -> dict[str, str]:
    return files(project, root) | {"requirements.txt": requirements_file(project, root, ["azure"])}


def _function_app(project: Project, triggers: list[TriggerSpec], timeout: int) -> str:
    variables = {TIMEOUT: str(timeout)} | _urls(project, triggers) | project.settings.environment
    calls = [_call(project, each) for each in triggers]
    calls += ["azure.timers(functions, app)"] * bool(project.app.jobs)
    imports = "import azure.functions as func\nfrom eventsource_fn.runtimes import azure"
    return "\n".join(
        [
            f"{comment(NOTICE)}import os\n",
            "# The function app's own settings go before these.",
            *(f"os.environ.setdefault({name!r}, {value!r})" for name, value in variables.items()),
            f"\n{project.entry.code(imports)}",
            "functions = func.FunctionApp()",
            *calls,
            "",
        ]
    )


def _urls(project: Project, triggers: list[TriggerSpec]) -> dict[str, str]:
    app = project.app
    names = {each.kind: each.resource or project.slug for each in reversed(triggers)}
    queue = f"storagequeue://{_STORAGE}/{names['storagequeue']}"
    urls = {DEAD_LETTERS: queue}  # They go to its poison queue, which Azure's host uses too.
    if app.may_emit and "servicebus" in names:
        sessions = "?sessions=true" * app.ordered
        urls[EMIT_TO] = f"servicebus://{_SERVICE_BUS}/{names['servicebus']}{sessions}"
    elif app.may_emit:
        # A queue has one reader, so what the app does not handle itself goes to another.
        is_for_others = app.emitted_types and app.emitted_types.isdisjoint(app.handled_types)
        urls[EMIT_TO] = f"{queue}-emitted" if is_for_others else queue
    urls[DEDUPE_STORE] = f"azuretable://{_STORAGE}/{project.slug.replace('-', '')}dedupe"
    return urls


def _call(project: Project, trigger: TriggerSpec) -> str:
    name = trigger.resource or project.slug
    if trigger.kind == "storagequeue":
        return f"azure.storage_queue(functions, app, queue={name!r}, connection={_STORAGE!r})"
    if trigger.kind == "eventhubs":
        return f"azure.event_hub(functions, app, hub={name!r}, connection={_EVENT_HUBS!r})"
    rest = f"connection={_SERVICE_BUS!r}" + ", sessions=True" * project.app.ordered
    if subscription := trigger.options.get("subscription"):
        place = f"topic={name!r}, subscription={subscription!r}"
        return f"azure.service_bus_topic(functions, app, {place}, {rest})"
    return f"azure.service_bus_queue(functions, app, queue={name!r}, {rest})"


def _host(project: Project, timeout: int) -> dict[str, object]:
    policy = project.app.policy
    wait = max(math.ceil(policy.retry_delay), 30)
    if wait >= 86_400:
        raise ConfigurationError(
            "a Storage Queue's message cannot wait for a day: lower retry_delay"
        )
    for_outage = math.ceil(min(policy.outage_limit, 86_400) / wait)
    return {
        "version": "2.0",
        "functionTimeout": _span(timeout),
        "extensionBundle": {
            "id": "Microsoft.Azure.Functions.ExtensionBundle",
            "version": "[4.0.0, 5.0.0)",
        },
        "extensions": {
            "serviceBus": {
                "autoCompleteMessages": True,
                "maxAutoLockRenewalDuration": _span(timeout + 60),
            },
            "queues": {
                "maxDequeueCount": policy.most_retries + 2 + for_outage,
                "visibilityTimeout": _span(wait),
                "messageEncoding": "none",
            },
            "eventHubs": {"initialOffsetOptions": {"type": "fromStart"}},
        },
    }


def _span(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
