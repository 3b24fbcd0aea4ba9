"""The command line, in a process of its own."""

import json
import os
import subprocess
import sys

from . import ROOT

COMMAND = [sys.executable, "-m", "eventsource_fn"]


def cli(*arguments, status=0, cwd=ROOT, env=None, input=b""):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        input=input,
        capture_output=True,
    )
    done.out, done.err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.out[-2000:] + done.err[-3000:]
    return done


def records(done):
    return [json.loads(text) for text in done.out.splitlines()]


def one_error_line(done):
    assert done.err.startswith("error: "), done.err
    assert len(done.err.splitlines()) == 1, done.err
    return done.err
