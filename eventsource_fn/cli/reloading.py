"""`run-local --reload`: run the same command again, in a new process, when a file changes."""

from __future__ import annotations

import importlib.util
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..app.text import one_line

QUIT = 3  # a run's exit status after pdb was quit

_VARIABLE = "_EVENTSOURCE_FN_RELOADED"
_STOP_SECONDS = 3.0


def is_a_run() -> bool:
    return _VARIABLE in os.environ


def keep_running(reference: str, files: Iterable[str | None]) -> int:
    """Until Ctrl-C. It watches these files, and the Python files here and beside the app's."""
    import watchfiles

    logging.getLogger("watchfiles").setLevel(logging.ERROR)
    given = {Path(each).resolve() for each in files if each and Path(each).is_file()}
    app = Path(reference.partition(".py")[0] + ".py").resolve()
    folders = {Path.cwd(), *(each.parent for each in (*given, app) if each.is_file())}
    is_source = watchfiles.PythonFilter()
    changes = watchfiles.watch(
        *folders,
        watch_filter=lambda change, path: is_source(change, path) or Path(path) in given,
        rust_timeout=200,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    next(changes)  # It watches from here on.
    run, has_told = _start(), False
    try:
        for changed in changes:
            if run.poll() == QUIT:
                return 1
            if changed:
                name = os.path.relpath(min(path for _, path in changed))
                _stop(run)
                print(f"\n{one_line(name)} has changed: running again\n", file=sys.stderr)
                _forget_compiled(path for _, path in changed)
                run, has_told = _start(), False
            elif run.returncode is not None and not has_told:
                print("\nwaiting for a change; Ctrl-C to stop", file=sys.stderr)
                has_told = True
    except KeyboardInterrupt:
        with suppress(subprocess.TimeoutExpired):
            run.wait(0.5)  # On a terminal it has had the Ctrl-C too.
    finally:
        _stop(run)
    return 0


def _start() -> subprocess.Popen[bytes]:
    with suppress(OSError):
        os.lseek(0, 0, os.SEEK_SET)  # for `--events - < file`
    command = [sys.executable, "-m", "eventsource_fn", *sys.argv[1:]]
    return subprocess.Popen(command, env=os.environ | {_VARIABLE: "1"})  # noqa: S603


def _stop(run: subprocess.Popen[bytes]) -> None:
    run.terminate()
    try:
        run.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:  # It may be in a long handler, or at a breakpoint.
        run.kill()
        run.wait()


def _forget_compiled(paths: Iterable[str]) -> None:
    """Python would reuse the bytecode after an edit within the same second that keeps the size."""
    for path in paths:
        with suppress(OSError):
            os.remove(importlib.util.cache_from_source(path))
