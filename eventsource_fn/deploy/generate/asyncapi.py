"""An AsyncAPI 3 document of what the app takes and emits."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import msgspec

from ...app.errors import ConfigurationError
from ...app.events import Event
from ...app.models import is_pydantic, type_name
from ..project import Project, read_pyproject, unique_names
from .text import NOTICE, comment, yaml_of

_SCHEMAS = "#/components/schemas/"


def files(project: Project, root: Path) -> dict[str, str]:
    app = project.app
    emitted = {type_name(cls): cls for it in app.handlers_and_jobs for cls in it.emits or ()}
    classes = emitted | {name: it.cls for name, it in app.routes.items() if it.handlers}
    keys = unique_names(list(classes), _key)
    schemas: dict[str, Any] = {}
    messages = {}
    for name, key in keys.items():
        _add_schemas(classes[name], key, schemas)
        messages[key] = {"name": name, "payload": {"$ref": _SCHEMAS + key}}
    actions = [
        ("receive", it, [n for n, r in app.routes.items() if it in r.handlers])
        for it in app.handlers
    ]
    actions += [("send", it, list(map(type_name, it.emits or ()))) for it in app.handlers_and_jobs]
    labels = unique_names([each.name for each in app.handlers_and_jobs], _key)
    operations = {
        f"{labels[handler.name]}.{action}": {
            "action": action,
            "title": handler.name,
            "channel": {"$ref": "#/channels/events"},
            "messages": [
                {"$ref": f"#/channels/events/messages/{keys[it]}"} for it in sorted(set(types))
            ],
        }
        for action, handler, types in sorted(actions, key=lambda it: (it[1].name, it[0]))
        if types
    }
    version = read_pyproject(root).get("project", {}).get("version", "0")
    listed = {key: {"$ref": f"#/components/messages/{key}"} for key in messages}
    document = {
        "asyncapi": "3.0.0",
        "info": {"title": app.name, "version": str(version)},
        "defaultContentType": "application/json",
        "channels": {"events": {"address": None, "messages": listed}},
        "operations": operations,
        "components": {"messages": messages, "schemas": schemas},
    }
    return {"asyncapi.yaml": comment(NOTICE) + yaml_of(document)}


def _key(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _add_schemas(cls: type, key: str, schemas: dict[str, Any]) -> None:
    """Nested schemas are prefixed with the event's key, since two events' may share a name."""
    template = f"{_SCHEMAS}{key}-{{name}}"
    parts: dict[str, Any] = {}

    def of_pydantic(model: Any) -> dict[str, Any]:
        if not is_pydantic(model):
            raise NotImplementedError
        import pydantic

        schema = pydantic.TypeAdapter(model).json_schema(
            ref_template=template.replace("{name}", "{model}")
        )
        parts.update(schema.pop("$defs", {}))
        return schema

    try:
        if is_pydantic(cls):
            schema = of_pydantic(cls)
        else:
            (schema,), found = msgspec.json.schema_components(
                [cls], ref_template=template, schema_hook=of_pydantic
            )
            parts |= found
    except Exception as error:  # Each library raises its own class for a type with no schema.
        raise ConfigurationError(f"{cls.__name__} has no JSON schema: {error}") from None
    own = schema.get("$ref", "").removeprefix(f"{_SCHEMAS}{key}-")
    if own in parts and template.format(name=own) not in str(parts):
        schema = parts.pop(own)
    if issubclass(cls, Event) and schema.get("description") == inspect.getdoc(Event):
        del schema["description"]
    if not issubclass(cls, Event) and "properties" in schema:
        schema["properties"].setdefault("event_type", {"const": type_name(cls)})
    schemas[key] = _in_draft_7(schema)
    schemas |= {f"{key}-{name}": _in_draft_7(part) for name, part in sorted(parts.items())}


def _in_draft_7(value: Any) -> Any:
    """Both libraries write a later draft of JSON Schema than AsyncAPI reads."""
    if isinstance(value, list):
        return list(map(_in_draft_7, value))
    if not isinstance(value, dict):
        return value
    schema = {key: _in_draft_7(item) for key, item in value.items()}
    if isinstance(schema.get("prefixItems"), list):
        schema["additionalItems"] = schema.pop("items", True)
        schema["items"] = schema.pop("prefixItems")
    if isinstance(mark := schema.get("discriminator"), dict) and "propertyName" in mark:
        del schema["discriminator"]
    return schema
