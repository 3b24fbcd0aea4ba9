"""The `eventsource-fn` command."""

from __future__ import annotations

import io
import logging
import sys
from typing import Any

import click

from ..app.errors import BrokerError, ConfigurationError, DebuggerQuitError, ServiceError, leaves_of
from ..app.text import describe, one_line
from . import check, deploying, dlq, invoke, publish, reloading, run_local, status, worker
from .tracebacks import user_traceback


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace", line_buffering=True)
        cause: BaseException | None = None
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except click.UsageError as error:
            if type(error).__name__ == "NoArgsIsHelpError":
                raise
            command = error.ctx.command_path if error.ctx else ctx.command_path
            code, message = 2, f"{error.format_message()} See `{command} --help`."
        except DebuggerQuitError as error:
            code, message = reloading.QUIT if reloading.is_a_run() else 1, str(error)
        except (ConfigurationError, BrokerError, ServiceError) as error:
            code, message = 2 if isinstance(error, ConfigurationError) else 1, str(error)
            cause = error.__cause__
        except Exception as error:
            # A traceback with none of the user's code is a bug of ours, so it is shown whole.
            if not user_traceback(cause := error):
                raise
            code, message = 1, f"the app's lifespan failed: {describe(leaves_of(error)[0])}"
        if worker.LOGS_ERRORS in ctx.meta:
            logging.getLogger("eventsource_fn").error("%s", one_line(message, 2000), exc_info=cause)
        else:
            lead = f"{user_traceback(cause)}\n" if cause else ""
            word = click.style("error:", fg="red", bold=True)
            click.echo(f"{lead}{word} {one_line(message, 2000)}", err=True)
        ctx.exit(code)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        run_local.run_local,
        worker.worker,
        status.status,
        publish.publish,
        invoke.invoke,
        dlq.dlq,
        check.check,
        deploying.init,
        deploying.generate,
        deploying.build,
    ],
)
@click.version_option(package_name="eventsource-fn", prog_name="eventsource-fn")
def main() -> None:
    """Run, feed, inspect and deploy event handlers.

    APP is module:name or path/to/file.py[:name]. Exit status: 0 done, dead letters included;
    1 failed; 2 wrong call or unreadable input.
    """
