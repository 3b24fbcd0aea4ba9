"""Which dead letters a command is for."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import TypedDict

import msgspec

from ..app.errors import ConfigurationError
from ..delivery.letters import DeadLetter


class Filters(TypedDict, total=False):
    event_type: str | None
    handler: str | None
    error: str | None
    since: datetime | None
    until: datetime | None
    limit: int | None


class Selection(msgspec.Struct, frozen=True):
    ids: Collection[str] = ()
    event_type: str | None = None
    handler: str | None = None
    error: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if any(each and not getattr(each, "tzinfo", None) for each in (self.since, self.until)):
            raise ConfigurationError("since and until are datetimes with a time zone")
        if self.limit is not None and self.limit < 0:
            raise ConfigurationError(f"limit must be 0 or more, not {self.limit}")

    def after(self, count: int) -> Selection:
        """Once so many have been dealt with."""
        return msgspec.structs.replace(self, limit=self.limit and self.limit - count)

    def matches(self, letter: DeadLetter) -> bool:
        if self.ids and letter.event_id not in self.ids and letter.position not in self.ids:
            return False
        errors = [letter.error_type, letter.error_message]
        errors += [text for each in letter.failures for text in (each.error_type, each.message)]
        at = letter.failed_at
        return (
            self.event_type in (None, letter.event_type)
            and (self.handler is None or self.handler in letter.handlers)
            and (self.error is None or any(self.error.lower() in text.lower() for text in errors))
            and (self.since is None or bool(at and at >= self.since))
            and (self.until is None or bool(at and at < self.until))
        )
