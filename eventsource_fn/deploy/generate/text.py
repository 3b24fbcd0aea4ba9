"""What the generators share: comments, YAML, triggers and schedules as text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import parse_qsl

import msgspec
import yaml

from ...app.errors import ConfigurationError
from ...app.schedules import Schedule
from ...app.text import one_line, printable

NOTICE = "Written by `eventsource-fn generate`. Change the app or pyproject.toml, not this file."

_EVERY_CLOUDS_KINDS = (
    *("sqs", "eventbridge", "sns", "s3", "kinesis", "dynamodb", "msk", "mq"),
    *("pubsub", "storagequeue", "servicebus", "eventhubs"),
)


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


class Trigger(msgspec.Struct, frozen=True):
    kind: str
    resource: str  # empty for a new one
    options: dict[str, str]


def triggers_in(
    texts: list[str], kinds: Mapping[str, Collection[str]], target: str
) -> list[Trigger]:
    """Each is `kind`, or `kind=resource` for an existing one, with any options after a `?`."""
    found = []
    for text in dict.fromkeys(texts):
        head, _, query = text.partition("?")
        kind, _, resource = head.partition("=")
        if (kind := kind.lower()) not in kinds:
            if kind in _EVERY_CLOUDS_KINDS:
                continue  # One table serves every cloud.
            raise ConfigurationError(
                f"{target} has no trigger {one_line(kind)}; --trigger takes {', '.join(kinds)}, "
                "and after an = an existing resource"
            )
        options = dict(parse_qsl(query, keep_blank_values=True))
        if unknown := sorted(options.keys() - set(kinds[kind])):
            takes = ", ".join(kinds[kind]) or "none"
            raise ConfigurationError(
                f"{kind} has no option {one_line(unknown[0])}; it takes {takes}"
            )
        found.append(Trigger(kind, resource, options))
    return found


def plain_cron(job: str, schedule: Schedule, platform: str) -> str:
    """For a scheduler with no `L`, `#` or Sunday as 7."""
    fields = schedule.fields()
    is_both = len(fields.days) < 31 and len(fields.weekdays) < 7 and not fields.either_day
    if not fields.is_plain or is_both:
        raise ConfigurationError(f"{platform} has no form for '{schedule.cron}', the cron of {job}")
    parts = (fields.minutes, fields.hours, fields.days, fields.months, fields.weekdays)
    spans = zip(parts, (60, 24, 31, 12, 7), strict=True)
    return " ".join("*" if len(it) == n else ",".join(map(str, sorted(it))) for it, n in spans)
