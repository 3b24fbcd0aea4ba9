"""A worker's options, declared once: for `Worker`, for the command line and for the test kit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from ... import brokers
from ...app.application import App, manifest_of
from ...app.errors import ConfigurationError
from ...app.manifest import Manifest
from ...app.units import seconds_in
from ...brokers.port import Settings

_OVERRIDES = "Overrides the app's."


def _option(default: object, metavar: str | None, help: str, least: int | None = None) -> Any:
    """The metavar `N` or `MS` makes it a whole number, and no metavar makes it a switch."""
    facts = {"metavar": metavar, "help": help, "least": least}
    return dataclasses.field(default=default, metadata=facts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a setting to the app."""

    broker: str = "redis"
    drain: bool = _option(False, None, "End when nothing is left, waiting retries included.")
    source: str | Sequence[str] = _option((), "NAME", "An existing stream, queue or topic.")
    dlq: str | None = _option(None, "NAME", "An existing stream, queue or topic as the DLQ.")
    prefix: str | None = _option(
        None, "NAME", "The root of stream, queue and topic names.  [default: events]"
    )
    group: str | None = _option(None, "NAME", "The consumer group.  [default: the app's name]")
    emit_to: str | None = _option(None, "URL", "Where ctx.emit publishes.")
    max_retries: int | None = _option(None, "N", _OVERRIDES, least=0)
    retry_delay: float | None = _option(None, "SECONDS", _OVERRIDES, least=0)
    outage_limit: float | None = _option(
        None,
        "SECONDS",
        "How long a handler that is down is waited for.  "
        "[default: the app's; 0 with --drain or an emulation]",
        least=0,
    )
    concurrency: int | None = _option(None, "N", f"Each handler's slots. {_OVERRIDES}", least=1)
    pending_idle_ms: int = _option(
        60_000, "MS", "How long a dead worker counts as alive, and keeps what it had taken.", 100
    )
    grace: float = _option(
        25.0, "SECONDS", "How long running handlers get after SIGTERM or Ctrl-C.", least=0
    )
    health: str | None = _option(None, "HOST:PORT", "Serve /livez, /readyz and /metrics here.")
    retention: str | timedelta | None = _option(
        None, "AGE", "On Redis, trim what is older, as in 7d, once every group has finished it."
    )
    no_jobs: bool = _option(False, None, "Leave the schedules to CronJobs or another worker.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, least = getattr(self, field.name), field.metadata.get("least")
            if None not in (value, least) and not value >= least:
                raise ConfigurationError(f"{field.name} must be {least} or more, not {value!r}")
        self.retention_seconds()  # It raises if that is no age.

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else tuple(dict.fromkeys(self.source))

    @property
    def must_end(self) -> bool:
        """Such a run waits out nothing, unless it is told to."""
        return self.outage_limit is None and (self.drain or self.broker in brokers.EMULATIONS)

    def retention_seconds(self) -> float | None:
        return None if self.retention is None else seconds_in(self.retention, "retention")

    def applied_to(self, app: App) -> Manifest:
        manifest, limit = manifest_of(app), 0 if self.must_end else self.outage_limit
        given = {
            "max_retries": self.max_retries,
            "retry_delay": self.retry_delay,
            "outage_limit": limit,
        }
        policy = replace(manifest.policy, **{k: v for k, v in given.items() if v is not None})
        return replace(
            manifest, policy=policy, concurrency=self.concurrency or manifest.concurrency
        )

    def hang_limit(self, manifest: Manifest) -> float | None:
        return None if self.must_end else manifest.policy.outage_limit or math.inf

    def settings(self, manifest: Manifest) -> Settings:
        # A batch handler has few slots, but takes many events.
        slots = [
            manifest.concurrency if it.batch else manifest.slots_of(it) for it in manifest.handlers
        ]
        return brokers.settings_for(
            self.broker,
            self.prefix,
            group=self.group or manifest.name,
            sources=self.sources,
            dlq=self.dlq,
            pending_idle_ms=self.pending_idle_ms,
            concurrency=max(slots, default=manifest.concurrency),
            retry_delays=frozenset(manifest.policy.delays()),
            ordered=manifest.ordered,
            types=manifest.handled_types,
        )
