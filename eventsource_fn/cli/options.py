"""Options that several commands share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import click

from ..app.errors import ConfigurationError
from ..app.variables import BROKER, EMIT_TO_NAMES
from ..brokers import EMULATIONS, QUEUE_SCHEMES
from ..hosts.worker.options import Options

Command = Callable[..., None]


def stack(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def require_a_real_group(broker: str, group: str) -> None:
    if broker in EMULATIONS:
        raise ConfigurationError(f"an emulated {broker} keeps nothing after its run: give a URL")
    if not group and broker.partition(":")[0] not in QUEUE_SCHEMES:
        raise ConfigurationError(
            "--group is missing: unless the worker had one, it is the app's name"
        )


broker_url = click.option(
    "--broker", required=True, envvar=BROKER, show_envvar=True, metavar="URL", help="The broker."
)


def worker_option(name: str, parameter: str | None = None) -> Callable[[Command], Command]:
    """The flag for a field of `Options`."""
    field = next(each for each in dataclasses.fields(Options) if each.name == name)
    metavar, least = field.metadata["metavar"], field.metadata["least"]
    facts: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
    if least is not None:
        numbers = click.IntRange if metavar in ("N", "MS") else click.FloatRange
        facts |= {"type": numbers(least), "default": field.default, "show_default": True}
    if name == "emit_to":
        facts |= {"envvar": EMIT_TO_NAMES, "show_envvar": True}
    names = f"--{name.replace('_', '-')}", parameter or name
    return click.option(*names, help=field.metadata["help"], multiple=name == "source", **facts)


prefix, dlq, emit_to = map(worker_option, ("prefix", "dlq", "emit_to"))
as_json = click.option("--json", "as_json", is_flag=True, help="Print only JSON Lines.")
parameters = click.option(
    "--parameter",
    "parameters",
    multiple=True,
    metavar="KEY=VALUE",
    help="A template parameter's value; repeatable.",
)
existing_group = click.option(
    "--group", default="", metavar="NAME", help="The group: by default, an app's name."
)
sources = worker_option("source", "sources")

_IN_PRODUCTION = ("health", "retention", "no_jobs")
_NAMES = [field.name for field in dataclasses.fields(Options) if field.metadata]
consuming = stack(*[worker_option(name) for name in _NAMES if name not in _IN_PRODUCTION])
in_production = stack(*map(worker_option, _IN_PRODUCTION))
