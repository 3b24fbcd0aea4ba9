"""The triggers that `--trigger` and the setting `triggers` ask for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from urllib.parse import parse_qsl

import msgspec

from ...app.errors import ConfigurationError
from ...app.text import one_line

_ALL_KINDS = (
    "sqs",
    "eventbridge",
    "sns",
    "s3",
    "kinesis",
    "dynamodb",
    "msk",
    "mq",
    "pubsub",
    "storagequeue",
    "servicebus",
    "eventhubs",
)


class TriggerSpec(msgspec.Struct, frozen=True):
    kind: str
    resource: str  # empty for a new one
    options: dict[str, str]


def parse_triggers(
    texts: list[str], kinds: Mapping[str, Collection[str]], target: str
) -> list[TriggerSpec]:
    """Each is `kind`, or `kind=resource` for an existing one, with any options after a `?`."""
    found = []
    for text in dict.fromkeys(texts):
        head, _, query = text.partition("?")
        kind, _, resource = head.partition("=")
        if (kind := kind.lower()) not in kinds:
            if kind in _ALL_KINDS:
                continue  # It is another cloud's kind: one list of triggers serves every target.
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
        found.append(TriggerSpec(kind, resource, options))
    return found
