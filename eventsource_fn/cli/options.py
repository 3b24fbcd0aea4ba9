"""Options that several commands share."""

import click

BROKER = "EVENTSOURCE_FN_BROKER"

broker_url = click.option(
    "--broker", required=True, envvar=BROKER, show_envvar=True, metavar="URL", help="The broker."
)
prefix = click.option(
    "--prefix", metavar="NAME", help="The root of stream, queue and topic names.  [default: events]"
)
dlq = click.option("--dlq", metavar="NAME", help="An existing stream, queue or topic as the DLQ.")
emit_to = click.option(
    "--emit-to",
    envvar="EVENTSOURCE_FN_EMIT_TO",
    show_envvar=True,
    metavar="URL",
    help="Where ctx.emit publishes.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print only JSON Lines.")
function = click.option(
    "--function", metavar="NAME", help="The template's function for this app, if it has several."
)
parameters = click.option(
    "--parameter",
    "parameters",
    multiple=True,
    metavar="KEY=VALUE",
    help="A template parameter's value; repeatable.",
)
