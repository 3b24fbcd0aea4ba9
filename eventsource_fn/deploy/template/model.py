"""A SAM template, with every value resolved that can be without an AWS account."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .values import Link, Unknown, dig, first_unknown, last_name, listed, text_of

QUEUE_URL = "https://sqs/"

_NO_VALUE = object()


class Template:
    def __init__(
        self,
        document: dict[str, Any],
        parameters: Mapping[str, Any],
        folder: Path,
        assumed: str | None = None,
    ) -> None:
        self.folder = folder
        self._document = document
        self._parameters = parameters
        self._assumed = assumed
        everything = {str(name): each for name, each in document["Resources"].items()}
        # Loops and includes: only CloudFormation knows the resources that they stand for.
        self.macros = [name for name in everything if name.startswith("Fn::")]
        self._resources = {name: it for name, it in everything.items() if name not in self.macros}
        self._conditions: dict[str, Any] = {}

    def names_of(self, *kinds: str) -> list[str]:
        return [name for kind in kinds for name in self._resources if self.type_of(name) == kind]

    def metadata(self, name: str) -> Any:
        return self._resources[name].get("Metadata")

    def has_connectors(self, name: str) -> bool:
        return "Connectors" in self._resources[name] or bool(
            self.names_of("AWS::Serverless::Connector")
        )

    def referring_to(self, names: Collection[str]) -> list[str]:
        """The other resources that refer to any of these, under any condition."""
        others = (name for name in self._resources if name not in names)
        return [
            it
            for it in others
            if not _references(self._resources[it].get("Properties")).isdisjoint(names)
        ]

    def find(self, kind: str, reference: Any, name_key: str) -> str | None:
        """The resource of this kind that a link, a name or an ARN stands for."""
        wanted = last_name(reference)
        return next(
            (it for it in self.names_of(kind) if wanted in (it, self.properties(it).get(name_key))),
            None,
        )

    def type_of(self, name: str) -> str:
        return str(self._resources[name].get("Type"))

    def service_of(self, value: Any) -> str:
        """`sqs` for a queue of this template, for its ARN, and for `SQS` itself."""
        label = self.type_of(value.resource) if isinstance(value, Link) else str(value)
        words = label.lower().split(":")
        return words[2] if words[2:] else words[0]

    def is_enabled(self, name: str) -> bool:
        """False only if the resource's condition is known to be false."""
        condition = self._resources[name].get("Condition")
        return condition is None or self._condition(condition) is not False

    def with_resource_enabled(self, name: str) -> Template:
        """The template with this resource's condition true, since a parameter may make it so."""
        condition = self._resources[name].get("Condition")
        return (
            Template(self._document, self._parameters, self.folder, condition)
            if condition
            else self
        )

    def properties(self, name: str) -> dict[str, Any]:
        own = self._resources[name].get("Properties") or {}
        if self.type_of(name) == "AWS::Serverless::Function":
            own = _merged(dig(self._document, "Globals", "Function") or {}, own)
        own = self.resolve(own)
        return own if isinstance(own, dict) else {}

    def resolve(self, value: Any) -> Any:
        if isinstance(value, list):
            return [item for item in map(self.resolve, value) if item is not _NO_VALUE]
        if not isinstance(value, dict):
            is_dynamic = isinstance(value, str) and "{{resolve:" in value
            return Unknown("a dynamic reference") if is_dynamic else value
        if name := _intrinsic(value):
            try:
                return self._call(name.removeprefix("Fn::"), value[name])
            except (LookupError, TypeError, ValueError):
                return Unknown(f"a {name} that cannot be followed")
        pairs = ((str(key), self.resolve(item)) for key, item in value.items())
        return {key: item for key, item in pairs if item is not _NO_VALUE}

    def _call(self, function: str, argument: Any) -> Any:
        match function, argument:
            case "Ref", str():
                return self._ref(argument)
            case "GetAtt", str(name):
                return self._ref(name)
            case "GetAtt", [str(name), *attribute]:
                return self._ref(".".join([name, *map(str, attribute)]))
            case "Condition", str():
                return self._condition(argument)
            case "If", [condition, then, otherwise]:
                holds = self._condition(condition)
                return (
                    holds
                    if isinstance(holds, Unknown)
                    else self.resolve(then if holds else otherwise)
                )
            case ("Sub", str(text)) | ("Sub", [str(text), dict()]):
                return self._sub(
                    text, self.resolve(argument[1]) if isinstance(argument, list) else {}
                )
        return self._compute(function, self.resolve(argument))

    def _compute(self, function: str, values: Any) -> Any:
        if unknown := first_unknown(_flat(values)):
            return unknown
        match function, values:
            case "Equals", [left, right]:
                return text_of(left) == text_of(right)
            case "Not", [value]:
                return not value
            case "And" | "Or", list():
                return all(values) if function == "And" else any(values)
            case "Join", [str(separator), list(parts)]:
                return separator.join(map(self._interpolated, parts))
            case "Split", [str(separator), str(text)]:
                return text.split(separator)
            case "Select", [index, list(items)]:
                return items[int(index)]
            case "FindInMap", [name, first, second, *_]:
                return self.resolve(self._document["Mappings"][name][first][second])
        return Unknown(f"an Fn::{function}")

    def _ref(self, name: str) -> Any:
        if name == "AWS::NoValue":
            return _NO_VALUE
        resource, _, attribute = name.partition(".")
        if resource in self._resources:
            return Link(resource, attribute)
        function, _, alias = resource.rpartition("Alias")  # the id that SAM gives an alias
        if alias and function in self.names_of("AWS::Serverless::Function"):
            return Link(function, "Alias")
        return self._parameters.get(name, Unknown(f"the parameter {name}"))

    def _interpolated(self, value: Any) -> str:
        """In a string, a resource's id stands for its name or ARN. A queue's URL gets a prefix."""
        is_queue = isinstance(value, Link) and self.type_of(value.resource) == "AWS::SQS::Queue"
        if is_queue and value.attribute in ("", "QueueUrl"):
            return f"{QUEUE_URL}{value.resource}"
        return text_of(value)

    def _condition(self, name: str) -> Any:
        if name == self._assumed:
            return True
        if name not in self._conditions:
            # Set first, so that a condition which refers to itself stays unknown.
            self._conditions[name] = Unknown(f"the condition {name}")
            if definition := dig(self._document, "Conditions", name):
                self._conditions[name] = self.resolve(definition)
        return self._conditions[name]

    def _sub(self, text: str, variables: Mapping[str, Any]) -> Any:
        parts = re.split(r"\$\{([^!}][^}]*)\}", text)
        values = [variables.get(name) or self._ref(name) for name in parts[1::2]]
        if len(values) == 1 and not parts[0] and not parts[2]:
            return values[0]
        # The region or the account changes no setting that matters here.
        values = [
            name.replace("::", "-") if name.startswith("AWS::") else value
            for name, value in zip(parts[1::2], values, strict=True)
        ]
        if unknown := first_unknown(values):
            return unknown
        parts[1::2] = map(self._interpolated, values)
        return "".join(parts)


def _references(value: Any) -> set[str]:
    if isinstance(value, list):
        return set().union(*map(_references, value))
    if not isinstance(value, dict):
        return set()
    name, found = _intrinsic(value), _references(list(value.values()))
    text = str(next(iter(listed(value.get(name))), ""))
    if name in ("Ref", "Fn::GetAtt"):
        found.add(text.partition(".")[0])
    return found.union(re.findall(r"\$\{(\w+)", text)) if name == "Fn::Sub" else found


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]


def _intrinsic(value: dict[Any, Any]) -> str | None:
    name = str(next(iter(value), ""))
    return name if len(value) == 1 and re.match("Ref$|Condition$|Fn::", name) else None


def _merged(shared: Any, own: Any) -> Any:
    """SAM's rule for `Globals`: maps merge, lists add up, and anything else is replaced."""
    if all(isinstance(each, dict) and not _intrinsic(each) for each in (shared, own)):
        return shared | {key: _merged(shared.get(key), item) for key, item in own.items()}
    return shared + own if isinstance(shared, list) and isinstance(own, list) else own
