"""`eventsource-fn run-local --template`."""

from __future__ import annotations

import os

import click

from ..app.text import one_line
from ..application import manifest_of
from ..codec.decoding import messages_reader
from ..deploy.player import Player, SqsSetup
from ..deploy.template import load_template
from .events_file import EventsFile
from .loading import load_app
from .report import Report
from .terminal import configure_logging


def play(
    reference: str,
    template: str,
    function: str | None,
    parameters: tuple[str, ...],
    file: EventsFile,
    report: Report,
    as_json: bool,
    outage_limit: float,
) -> None:
    setup = SqsSetup.of(load_template(template, parameters), function)
    # The template's variables replace the shell's before the app is imported, as on Lambda.
    for name in [name for name in os.environ if name.startswith("EVENTSOURCE_FN_")]:
        del os.environ[name]
    os.environ.update(setup.variables)
    app = load_app(reference)
    configure_logging(show_failures=as_json)
    player = Player(app, setup, report.attempt, outage_limit)
    report.expected, report.dlq, report.explain = file.count, setup.dlq, player.explain
    report.counts["lost"] = 0
    report.say(
        f"{app.name} on emulated Lambda and SQS: no account, visibility waits fast-forwarded"
    )
    report.say(one_line(setup.describe(), 500))
    player.run(messages_reader(manifest_of(app), setup.is_fifo)(file))
    report.summary()
    if lost := report.counts["lost"]:
        report.terminal.note(
            f"error: this template lost {lost} event{'s' * (lost != 1)}: "
            f"run eventsource-fn check {one_line(reference)} --template {one_line(template)}"
        )
        raise click.exceptions.Exit(1)
