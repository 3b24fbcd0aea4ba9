"""Load a SAM template, and resolve what can be resolved without an account."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from ..app.errors import ConfigurationError
from ..app.text import one_line
from ..codec.limits import MAX_DEPTH

_MAX_BYTES = 2**20  # CloudFormation's own limit
_MOST_VALUES = 500_000  # YAML aliases can make a small file unfold into billions.


class Unknown(msgspec.Struct, frozen=True):
    """A value that only a deployment knows."""

    why: str


class Link(msgspec.Struct, frozen=True):
    """A `Ref` or `GetAtt` of a resource in this template."""

    resource: str


_NO_VALUE = object()


class Template:
    def __init__(
        self, document: dict[str, Any], parameters: Mapping[str, Any], assumed: str | None = None
    ) -> None:
        self._document = document
        self._parameters = parameters
        self._assumed = assumed
        everything = {str(name): each for name, each in document["Resources"].items()}
        # Loops and includes: only CloudFormation knows the resources that they stand for.
        self.macros = [name for name in everything if name.startswith("Fn::")]
        self._resources = {name: it for name, it in everything.items() if name not in self.macros}
        self._conditions: dict[str, Any] = {}

    def names_of(self, kind: str) -> list[str]:
        return [name for name in self._resources if self.type_of(name) == kind]

    def type_of(self, name: str) -> str:
        return str(self._resources[name].get("Type"))

    def service_of(self, value: Any) -> str:
        """`sqs` for a queue of this template, for its ARN, and for `SQS` itself."""
        label = self.type_of(value.resource) if isinstance(value, Link) else str(value)
        words = label.lower().split(":")
        return words[2] if words[2:] else words[0]

    def is_on(self, name: str) -> bool:
        """False only if the resource's condition is known to be false."""
        condition = self._resources[name].get("Condition")
        return condition is None or self._condition(condition) is not False

    def with_resource_on(self, name: str) -> Template:
        """As it would be with this resource's condition true, since a parameter may make it so."""
        condition = self._resources[name].get("Condition")
        return Template(self._document, self._parameters, condition) if condition else self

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
            case ("GetAtt", str(name)) | ("GetAtt", [str(name), *_]):
                return self._ref(name.partition(".")[0])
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
        if unknown := next((each for each in _flat(values) if isinstance(each, Unknown)), None):
            return unknown
        match function, values:
            case "Equals", [left, right]:
                return text_of(left) == text_of(right)
            case "Not", [value]:
                return not value
            case "And" | "Or", list():
                return all(values) if function == "And" else any(values)
            case "Join", [str(separator), list(parts)]:
                return separator.join(map(text_of, parts))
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
        if name.partition(".")[0] in self._resources:
            return Link(name.partition(".")[0])
        return self._parameters.get(name, Unknown(f"the parameter {name}"))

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
        if unknown := next((each for each in values if isinstance(each, Unknown)), None):
            return unknown
        parts[1::2] = map(text_of, values)
        return "".join(parts)


def text_of(value: Any) -> str:
    if isinstance(value, Link):
        return value.resource
    return str(value).lower() if isinstance(value, bool) else str(value)


def dig(value: Any, *path: str) -> Any:
    """What lies at `path`: None if nothing does, or the `Unknown` that is in the way."""
    for key in path:
        if isinstance(value, Unknown):
            break
        value = value.get(key) if isinstance(value, dict) else None
    return value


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


class _Loader(yaml.SafeLoader):
    pass


def _short_form(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> dict[str, Any]:
    value: Any
    if isinstance(node, yaml.SequenceNode):
        value = loader.construct_sequence(node, deep=True)
    elif isinstance(node, yaml.MappingNode):
        value = loader.construct_mapping(node, deep=True)
    else:
        value = node.value
    return {tag if tag in ("Ref", "Condition") else f"Fn::{tag}": value}


_Loader.add_multi_constructor("!", _short_form)


def load_template(path: str, overrides: Sequence[str] = ()) -> Template:
    document = _parse(path)
    resources = dig(document, "Resources")
    if not isinstance(resources, dict) or not resources:
        raise ConfigurationError(f"{path} is not a SAM template: it has no Resources")
    if odd := [name for name, each in resources.items() if not _is_resource(name, each)]:
        raise ConfigurationError(f"{path}: cannot read the resource {one_line(str(odd[0]))}")
    declared = document.get("Parameters")
    declared = declared if isinstance(declared, dict) else {}
    parameters = {
        name: each["Default"]
        for name, each in declared.items()
        if dig(each, "Default") is not None and "SSM" not in str(each.get("Type"))
    }
    for name, has_value, value in (override.partition("=") for override in overrides):
        if not has_value or name not in declared:
            raise ConfigurationError(
                f"--parameter takes KEY=VALUE; {path} has {', '.join(declared) or 'no keys'}"
            )
        parameters[name] = value
    for name, value in parameters.items():
        if "List" in str(dig(declared[name], "Type")):
            parameters[name] = [item.strip() for item in str(value).split(",")]
    return Template(document, parameters)


def _is_resource(name: object, value: object) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("Condition", ""), str)
    return str(name).startswith("Fn::")


def _parse(path: str) -> Any:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigurationError(f"{path} is larger than 1 MiB, CloudFormation's limit")
        # JSON is YAML too, except for the tabs that editors indent it with.
        is_json = data.lstrip(b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n").startswith(b"{")
        document = json.loads(data) if is_json else yaml.load(data, _Loader)  # noqa: S506
        _refuse_if_huge(document, path)
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigurationError(f"{path}, line {error.lineno}: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigurationError(f"{path}, line {number}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigurationError(f"cannot read {path}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ConfigurationError(f"{path} is nested deeper than {MAX_DEPTH} levels") from None
    return document


def _refuse_if_huge(document: Any, path: str) -> None:
    pending, seen = [(document, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if depth > MAX_DEPTH:
            raise RecursionError
        if seen > _MOST_VALUES:
            raise ConfigurationError(
                f"the aliases of {path} unfold into over {_MOST_VALUES:,} values"
            )
        if isinstance(value, dict | list):
            pending += (
                (it, depth + 1) for it in (value.values() if isinstance(value, dict) else value)
            )
