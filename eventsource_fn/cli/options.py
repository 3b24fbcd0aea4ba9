"""Options that several commands share."""

from collections.abc import Callable

import click

from ..app.errors import ConfigurationError
from ..app.variables import BROKER, EMIT_TO_NAMES
from ..brokers import EMULATIONS, QUEUE_SCHEMES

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
prefix = click.option(
    "--prefix", metavar="NAME", help="The root of stream, queue and topic names.  [default: events]"
)
dlq = click.option("--dlq", metavar="NAME", help="An existing stream, queue or topic as the DLQ.")
emit_to = click.option(
    "--emit-to",
    envvar=EMIT_TO_NAMES,
    show_envvar=True,
    metavar="URL",
    help="Where ctx.emit publishes.",
)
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
sources = click.option(
    "--source", "sources", multiple=True, metavar="NAME", help="An existing stream, queue or topic."
)
# Those of `run-local` and `worker`, under the names of `Options`.
consuming = stack(
    click.option(
        "--drain", is_flag=True, help="End when nothing is left, waiting retries included."
    ),
    sources,
    dlq,
    prefix,
    click.option("--group", metavar="NAME", help="The consumer group.  [default: the app's name]"),
    emit_to,
    click.option("--max-retries", type=click.IntRange(0), metavar="N", help="Overrides the app's."),
    click.option(
        "--retry-delay", type=click.FloatRange(0), metavar="SECONDS", help="Overrides the app's."
    ),
    click.option(
        "--outage-limit",
        type=click.FloatRange(0),
        metavar="SECONDS",
        help="How long a handler that is down is waited for.  "
        "[default: the app's; 0 with --drain or an emulation]",
    ),
    click.option("--concurrency", type=click.IntRange(1), metavar="N", help="Overrides the app's."),
    click.option(
        "--pending-idle-ms",
        type=click.IntRange(100),
        default=60_000,
        show_default=True,
        metavar="MS",
        help="How long a dead worker counts as alive, and keeps what it had taken.",
    ),
    click.option(
        "--grace",
        type=click.FloatRange(0),
        default=25.0,
        show_default=True,
        metavar="SECONDS",
        help="How long running handlers get after SIGTERM or Ctrl-C.",
    ),
)
