"""`eventsource-fn status`."""

from __future__ import annotations

import asyncio
import json
import sys
from contextlib import suppress
from datetime import UTC, datetime

import click
import msgspec

from .. import brokers
from ..app.errors import BrokerError
from ..app.text import one_line
from ..app.units import in_words
from ..brokers.port import Settings, Status
from . import options
from .terminal import Terminal, configure_logging

_WATCH_SECONDS = 2.0
_COLUMNS = ("backlog", "in hand", "waiting retries", "dead letters", "oldest", "workers")


@click.command()
@options.broker_url
@options.existing_group
@options.prefix
@options.sources
@options.dlq
@click.option("--watch", is_flag=True, help="Look again every two seconds, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each look.")
def status(
    broker: str,
    group: str,
    prefix: str | None,
    sources: tuple[str, ...],
    dlq: str | None,
    watch: bool,
    as_json: bool,
) -> None:
    """Show what a group has yet to do, and who is doing it."""
    options.require_a_real_group(broker, group)
    configure_logging()
    settings = brokers.settings_for(broker, prefix, group=group, sources=sources, dlq=dlq)
    with suppress(KeyboardInterrupt):
        asyncio.run(_show(settings, watch, as_json))


async def _show(settings: Settings, watch: bool, as_json: bool) -> None:
    terminal, inspector, has_answered = Terminal(), brokers.make_inspector(settings), False
    try:
        while True:
            try:
                found = await inspector.status()
            except BrokerError as error:
                if not has_answered:
                    raise
                terminal.note(f"error: {error}")  # Watching is most useful during an outage.
            else:
                has_answered = True
                if as_json:
                    terminal.write(json.dumps(msgspec.to_builtins(found)))
                else:
                    _table(terminal, settings, found, watch)
            if not watch:
                return
            await asyncio.sleep(_WATCH_SECONDS)
    finally:
        await inspector.close()


def _table(terminal: Terminal, settings: Settings, found: Status, watch: bool) -> None:
    if watch and sys.stdout.isatty():
        click.clear()
    title = f"{one_line(settings.group)} on " * bool(settings.group) + str(settings.address)
    terminal.write(f"{terminal.style(title, bold=True)} at {datetime.now(UTC):%H:%M:%S} UTC\n")
    counts = found.backlog, found.in_hand, found.waiting_retries, found.dead_letters
    age = "-" if found.oldest_age is None else in_words(found.oldest_age)
    terminal.table(_COLUMNS, [[*map(_number, counts), age, _number(found.workers)]])
    if found.workers == 0 and any(counts[:3]):
        terminal.write(
            terminal.style("\nevents are waiting, and no worker is taking them", fg="red")
        )
    if found.note:
        terminal.write(terminal.style(f"\nnote: {found.note}", dim=True))
    if watch:
        terminal.write()


def _number(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"
