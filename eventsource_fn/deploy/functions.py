"""A template's functions."""

from __future__ import annotations

from typing import Any

from ..app.errors import ConfigurationError
from .findings import number
from .template import Link, Template, dig

_FUNCTION_TYPES = ("AWS::Serverless::Function", "AWS::Lambda::Function")
_INVOKE_CONFIG = "AWS::Lambda::EventInvokeConfig"


class Function:
    def __init__(self, template: Template, name: str) -> None:
        self.template = template
        self.name = name
        self.properties = template.properties(name)

    def variable(self, name: str) -> Any:
        return dig(self.properties, "Environment", "Variables", name)

    @property
    def timeout(self) -> int:
        return number(self.properties.get("Timeout"), "the function's Timeout", 3)

    @property
    def on_failure(self) -> Any:
        """Where an asynchronous invocation goes once Lambda has given up on it."""
        own = self.properties
        found = [
            dig(own, "EventInvokeConfig", "DestinationConfig", "OnFailure"),
            dig(own, "DeadLetterQueue", "TargetArn"),
            dig(own, "DeadLetterConfig", "TargetArn"),
        ]
        for name in filter(self.template.is_on, self.template.names_of(_INVOKE_CONFIG)):
            config = self.template.properties(name)
            if self.is_named_by(config.get("FunctionName")):
                found.append(dig(config, "DestinationConfig", "OnFailure", "Destination"))
        return next(filter(None, found), None)

    def is_named_by(self, value: Any) -> bool:
        if isinstance(value, Link):
            kind = self.template.type_of(value.resource)
            if kind in ("AWS::Lambda::Alias", "AWS::Lambda::Version"):
                value = self.template.properties(value.resource).get("FunctionName")
        if isinstance(value, str):
            names = self.name, self.properties.get("FunctionName")
            return any(part in names for part in value.split(":"))
        return bool(value == Link(self.name))


def functions_of(template: Template, chosen: str | None) -> list[Function]:
    """The chosen function, or else every one that may be written in Python."""
    names = [name for kind in _FUNCTION_TYPES for name in template.names_of(kind)]
    if chosen and chosen not in names:
        raise ConfigurationError(
            f"the template has no function {chosen}, only {', '.join(names) or 'none'}"
        )
    functions = [
        Function(template.with_resource_on(name), name) for name in ([chosen] if chosen else names)
    ]
    found = [each for each in functions if chosen or _may_be_python(each.properties.get("Runtime"))]
    if not found:
        raise ConfigurationError("the template has no Python function")
    return found


def _may_be_python(runtime: Any) -> bool:
    return not isinstance(runtime, str) or runtime.startswith(("python", "provided"))
