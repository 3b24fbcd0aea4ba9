"""`eventsource-fn worker`."""

from __future__ import annotations

import asyncio
import functools
import logging
import sys
from contextlib import ExitStack
from typing import Any

import click

from .. import logs
from ..app.variables import BROKER, LOG_FORMAT, warn_of_unknown
from ..concurrency.tasks import run_to_the_end
from ..hosts.worker.embedded import ObservedRunner, require_a_server
from ..hosts.worker.options import Options
from . import log_output, options
from .loading import load_app
from .signals import stopping_on_signals
from .supervised import Supervised

log = logging.getLogger("eventsource_fn")

LOGS_ERRORS = "eventsource_fn.logs_errors"  # in click's `meta`


def _prepare_logging(context: click.Context, _: object, log_format: str) -> str:
    """First of all, so that a mistake in another flag is reported in this format too."""
    if not context.resilient_parsing:
        context.meta[LOGS_ERRORS] = log_format
        if "--help" not in sys.argv and "-h" not in sys.argv:
            log_output.prepare(log_format, Supervised.has_a_supervisor())
    return log_format


@click.command()
@click.argument("reference", metavar="APP")
@click.option(
    "--broker", envvar=BROKER, show_envvar=True, metavar="URL", help="The broker. Required."
)
@options.consuming
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar=LOG_FORMAT,
    show_envvar=True,
    show_default=True,
    is_eager=True,
    callback=_prepare_logging,
    help="With json, every line is one object.",
)
@options.in_production
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="Run N workers, and restart any that crashes.",
)
def worker(reference: str, log_format: str, processes: int, **flags: Any) -> None:
    """Consume events and fire schedules, in production."""
    require_a_server(flags["broker"])
    link, health = Supervised.link(), flags["health"]
    flags["no_jobs"] |= bool(link and not link.is_first)
    given = Options(**flags)
    if processes > 1 and not link:
        from .supervisor import Supervisor

        logs.configure(log_format)
        raise click.exceptions.Exit(Supervisor(processes, flags["drain"]).run(health))
    app = load_app(reference)
    logs.configure(log_format)
    warn_of_unknown()
    observed = ObservedRunner(app, given)
    with ExitStack() as stack:
        if link:
            link.report_on(observed)
        elif health is not None:
            stack.enter_context(observed.serving(health))
        run_to_the_end(_run(observed, log_format, is_forceable=not link))
    log.info("stopped")


async def _run(observed: ObservedRunner, log_format: str, is_forceable: bool) -> None:
    loop, runner = asyncio.get_running_loop(), observed.runner

    def stop() -> None:
        runner.stop()
        log.info("stopping: running handlers have %g s", runner.options.grace)

    on_signal = functools.partial(loop.call_soon_threadsafe, stop)
    line_of = functools.partial(log_output.line_of, log_format)
    with stopping_on_signals(on_signal, [1, 2], line_of, is_forceable):
        await runner.run()
