"""A worker's options, and what they come to together with the app's own."""

from __future__ import annotations

import msgspec

from ... import brokers
from ...app.application import App, manifest_of
from ...app.errors import ConfigurationError
from ...app.policy import RetryPolicy
from ...brokers.port import Settings


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `run-local` and `worker`. None leaves a setting to the app."""

    broker: str = "redis"
    drain: bool = False
    sources: tuple[str, ...] = ()
    dlq: str | None = None
    prefix: str | None = None
    group: str | None = None
    emit_to: str | None = None
    max_retries: int | None = None
    retry_delay: float | None = None
    outage_limit: float | None = None  # for a run that must end, None is 0
    concurrency: int | None = None
    pending_idle_ms: int = 60_000
    grace: float = 25.0
    dedupe_store: str | None = None
    retention: float | None = None  # in seconds
    is_probed: bool = False  # Readiness then tells that the broker is away, so it is waited for.
    fires_jobs: bool = True

    def __post_init__(self) -> None:
        for name, least in (("concurrency", 1), ("pending_idle_ms", 100), ("grace", 0)):
            if (value := getattr(self, name)) is not None and not value >= least:
                raise ConfigurationError(f"{name} must be {least} or more, not {value!r}")


def policy_of(app: App, options: Options) -> RetryPolicy:
    given = {
        name: getattr(options, name) for name in ("max_retries", "retry_delay", "outage_limit")
    }
    if options.outage_limit is None and (options.drain or options.broker in brokers.EMULATIONS):
        given["outage_limit"] = 0
    changes = {name: value for name, value in given.items() if value is not None}
    return msgspec.structs.replace(manifest_of(app).policy, **changes)


def settings_of(app: App, options: Options) -> Settings:
    return brokers.settings_for(
        options.broker,
        options.prefix,
        group=options.group or app.name,
        sources=tuple(dict.fromkeys(options.sources)),
        dlq=options.dlq,
        pending_idle_ms=options.pending_idle_ms,
        concurrency=options.concurrency or manifest_of(app).concurrency,
        retry_delays=frozenset(policy_of(app, options).delays()),
        ordered=manifest_of(app).ordered,
        types=manifest_of(app).handled_types,
    )
