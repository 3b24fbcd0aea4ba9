"""`eventsource-fn run-local`."""

from __future__ import annotations

import asyncio
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from typing import Any, TextIO

import click
from click.core import ParameterSource

from ..app.errors import ConfigurationError
from ..app.routes import ANY_TYPE
from ..app.text import one_line
from ..app.variables import BROKER, warn_of_unknown
from ..brokers import EMULATIONS
from ..brokers.address import Address
from ..codec.decoding import messages_reader
from ..codec.encoding import Message
from ..concurrency.tasks import run_to_the_end
from ..delivery.values import Verdict
from ..hosts.worker.emulated import EmulatedRunner
from ..hosts.worker.options import Options
from ..hosts.worker.runner import Feed, Observer, Runner
from . import live_events, options, reloading
from .events_file import read_events
from .loading import load_app
from .report import Report
from .signals import end_with_the_parent, stopping_on_signals
from .terminal import Terminal, configure_logging, reserved_stdout
from .wording import explain

_TEMPLATE_FLAGS = {
    "reference",
    "events",
    "template",
    "function",
    "trigger",
    "parameters",
    "quiet",
    "as_json",
    "drain",
    "outage_limit",
    "reload",
}


@click.command("run-local")
@click.argument("reference", metavar="APP")
@click.option(
    "--broker",
    default="redis",
    envvar=BROKER,
    show_default=True,
    show_envvar=True,
    metavar="NAME|URL",
    help=f"{', '.join(EMULATIONS)} to emulate that in process, or a real broker's URL.",
)
@click.option("--events", metavar="FILE", help="Publish this file's events; - is stdin.")
@options.consuming
@click.option("--template", metavar="FILE", help="Play Lambda with a trigger of this SAM template.")
@click.option("--function", metavar="NAME", help="The template's function, if it has several.")
@click.option("--trigger", metavar="NAME|KIND", help="The trigger to play.  [default: SQS, if any]")
@options.parameters
@click.option("--quiet", is_flag=True, help="Show only failures and the summary.")
@options.as_json
@click.option("--reload", is_flag=True, help="Run again whenever a source file changes.")
def run_local(
    reference: str,
    events: str | None,
    template: str | None,
    function: str | None,
    trigger: str | None,
    parameters: tuple[str, ...],
    quiet: bool,
    as_json: bool,
    reload: bool,
    **flags: Any,
) -> None:
    """Consume events and fire schedules."""
    if reload and not reloading.is_a_run():
        raise click.exceptions.Exit(reloading.keep_running(reference, [events, template]))
    if reload:
        end_with_the_parent(signal.SIGTERM)
    with reserved_stdout(as_json) as out, ExitStack() as stack:
        report = Report(Terminal(out), as_json=as_json, quiet=quiet)
        if template:
            from .play import play  # Needs the YAML reader, which nothing else here does.

            _refuse_flags_beside_template(events)
            file = stack.enter_context(read_events(events or "-"))
            limit = flags["outage_limit"] or 0
            return play(
                reference, template, function, trigger, parameters, file, report, as_json, limit
            )
        if function or trigger or parameters:
            raise ConfigurationError(
                "--function, --trigger and --parameter go only with --template"
            )
        app = load_app(reference)
        configure_logging(show_failures=as_json)
        warn_of_unknown()
        is_emulated = flags["broker"] in EMULATIONS
        flags["drain"] |= is_emulated and events is not None
        if not is_emulated and not (address := Address(flags["broker"])).scheme:
            raise ConfigurationError(
                f"unknown broker '{address}': use {', '.join(EMULATIONS)}, or a URL such as "
                "redis://localhost:6379"
            )
        runner = (EmulatedRunner if is_emulated else Runner)(
            app, Options(**flags), _Observer(report)
        )
        source = runner.consumer.source
        read = messages_reader(runner.manifest, source.ordered, source.name.split(",")[0])
        bodies: Iterable[bytes] = ()
        live = spool = None
        if events == "-" and live_events.may_be_open():
            spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        if spool and live_events.is_open(spool):
            live = live_events.LiveEvents(spool, report.terminal.note)
            if sys.stdin.isatty():
                report.say("type an event on each line; Ctrl-D ends the input")
        elif events is not None:
            bodies = file = stack.enter_context(read_events(events, spool))
            report.expected = file.count if is_emulated else 0
        elif flags["drain"]:
            report.expected = 0

        async def feed() -> list[Message]:
            return list(read(await live.next())) if live else []

        run_to_the_end(_run(runner, read(bodies), feed if live else None, report, out))
        report.summary()
        if live and live.errors:
            raise click.exceptions.Exit(2)


def _refuse_flags_beside_template(events: str | None) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if is_given and option.name not in _TEMPLATE_FLAGS:
            raise ConfigurationError(
                f"{option.opts[0]} does not go with --template, which sets that"
            )
    if events is None:
        raise ConfigurationError("--template needs --events FILE, to fill its queue")


async def _run(
    runner: Runner, messages: Iterator[Message], feed: Feed | None, report: Report, out: TextIO
) -> None:
    loop = asyncio.get_running_loop()

    def stop() -> None:
        runner.stop()
        with suppress(OSError):  # Ctrl-C has also ended whatever was reading our output.
            grace = f"running handlers have {runner.options.grace:g} s"
            report.terminal.note(f"stopping: {grace}; again to stop at once")

    outputs = [1, 2] if out is sys.stdout else [out.fileno(), 2]
    with stopping_on_signals(lambda: loop.call_soon_threadsafe(stop), outputs):
        await runner.run(messages, feed)


class _Observer(Observer):
    def __init__(self, report: Report) -> None:
        self._report = report

    def started(self, runner: Runner) -> None:
        self._runner = runner
        report, consumer, flags = self._report, runner.consumer, runner.options
        is_emulated = isinstance(runner, EmulatedRunner)
        report.dlq = runner.dlq
        report.explain = lambda verdict: explain(verdict, consumer.source, runner.dlq)
        if flags.broker == "memory":
            broker = "emulated memory: in process, failures are only logged"
        elif is_emulated:
            broker = f"emulated {flags.broker}: no server, retry waits fast-forwarded"
        else:
            broker = f"real {consumer.system.removeprefix('aws_')} at {Address(flags.broker)}"
        report.say(f"{report.terminal.style(runner.manifest.name, bold=True)} on {broker}")
        if runner.dlq:
            group = f" as group {consumer.source.group}" if consumer.source.group else ""
            report.say(one_line(f"consuming {consumer.source.name}{group}; DLQ {runner.dlq}", 500))
        if types := sorted(
            runner.manifest.handled_types, key=lambda name: (name == ANY_TYPE, name)
        ):
            names = ("any other type" if name == ANY_TYPE else name for name in types)
            report.say(one_line(f"handling {', '.join(names)}", 500))
        if is_emulated and not flags.drain:
            report.say(
                "nothing can publish to an emulation: pass --events FILE, or - to type events"
            )

    def attempt(self, verdict: Verdict) -> None:
        try:
            self._report.attempt(verdict)
        except BrokenPipeError:
            self._runner.stop()  # As on SIGTERM, so that what is running is still acknowledged.

    def next_due(self, job: str, instant: datetime) -> None:
        self._report.next_due(job, instant)
