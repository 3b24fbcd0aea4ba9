"""Events that arrive while a run is on, `--reload`, and the debugger."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.support import until
from tests.support.command import COMMAND, cli

APP = """
from eventsource_fn import App, Event

class Ping(Event):
    n: int

app = App("pings")

@app.handler
{kind}def pong(event: Ping):
    {line}
"""


def write_app(folder, line='print("pong", event.n)', kind="async "):
    (folder / "app.py").write_text(APP.format(line=line, kind=kind))
    (folder / "events.jsonl").write_text('{"event_type": "Ping", "n": 1}')


@contextmanager
def running(folder, *flags):
    log = folder / "run.log"
    with log.open("wb") as out:
        command = [*COMMAND, "run-local", "app.py", *flags]
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=out, stderr=out
        )

    async def shows(text, times=1):
        await until(lambda: log.read_text().count(text) >= times)

    try:
        yield process, shows
    finally:
        process.terminate()
        process.wait()
        process.stdin.close()


@pytest.mark.parametrize("broker", ["emulated-kafka", "redis"])
async def test_each_line_of_an_open_pipe_is_delivered_as_it_arrives(make_bus, tmp_path, broker):
    write_app(tmp_path)
    with running(tmp_path, "--events", "-", "--drain", *make_bus(broker).flags) as (process, shows):
        for text, answer in (
            (b'{"event_type": "Ping", "n": 1}\n', "pong 1"),
            (b'{"event_type": Ping}\n', "line 2: not valid JSON"),
            (b'{"event_type": "Ping",\n "n": 2}\n', "pong 2"),
        ):
            process.stdin.write(text)
            process.stdin.flush()
            await shows(answer)
        process.stdin.close()
        await until(lambda: process.poll() == 2)
        await shows("dead-lettered")


async def test_reload_runs_the_file_again_and_survives_a_syntax_error(tmp_path):
    write_app(tmp_path)
    with running(tmp_path, "--events", "events.jsonl", "--reload") as (process, shows):
        await shows("waiting for a change")
        write_app(tmp_path, "print(")
        await shows("SyntaxError")
        write_app(tmp_path, 'print("PONG", event.n)')
        await shows("PONG 1")
        (tmp_path / "events.jsonl").write_text('{"event_type": "Ping", "n": 2}')
        await shows("PONG 2")
        process.terminate()
        await until(lambda: process.poll() == 0)


@pytest.mark.parametrize(("kind", "flags"), [("async ", []), ("", []), ("async ", ["--reload"])])
def test_quitting_the_debugger_ends_the_run(tmp_path, kind, flags):
    write_app(tmp_path, "breakpoint()\n    print('went on')", kind)
    arguments = "run-local", "app.py", "--events", "events.jsonl", *flags
    done = cli(*arguments, cwd=tmp_path, input=b"q\ny\n", status=1)
    assert "the debugger was quit" in done.err
    assert done.out.count("(Pdb)") == 1
    assert "retry  " not in done.out
