"""What the generators share: comments and YAML."""

from __future__ import annotations

import re
import textwrap
from typing import Any

import msgspec
import yaml

from ...app.text import printable

NOTICE = "Written by `eventsource-fn generate`. Change the app or pyproject.toml, not this file."


def comment(text: str, indent: str = "") -> str:
    lead = f"{indent}# "
    return textwrap.fill(printable(text), 100, initial_indent=lead, subsequent_indent=lead) + "\n"


class Tagged(msgspec.Struct, frozen=True):
    """As in CloudFormation's `!Ref Queue`."""

    tag: str
    text: str


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def choose_scalar_style(self) -> Any:
        event: Any = self.event
        is_simple = event.tag.startswith("!") and re.fullmatch(r"\w[\w.]*", event.value)
        return "" if is_simple else super().choose_scalar_style()


def _represent_list(dumper: yaml.SafeDumper, items: list[Any]) -> yaml.Node:
    is_short = not any(isinstance(it, dict | list) for it in items) and len(str(items)) < 80
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_Dumper.add_representer(Tagged, lambda dumper, it: dumper.represent_scalar(f"!{it.tag}", it.text))
_Dumper.add_representer(list, _represent_list)
# Text is quoted if it would be read as something else. Other parsers read more so than PyYAML does.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"([-+]?\.?\d[\d._]*([eE][-+]?\d+)?|0[oO][0-7]+|[yYnN])$"),
    list("-+.0123456789yYnN"),
)


def yaml_of(data: object, indent: str = "") -> str:
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=2**16)
    return textwrap.indent(text, indent)
