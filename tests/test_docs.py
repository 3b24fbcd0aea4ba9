"""The manual's samples run, and what it points to exists."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.command import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
URLS = {
    "redis": "redis://localhost:6379",
    "rabbitmq": "amqp://guest:guest@localhost:5672/",
    "kafka": "kafka://localhost:9092",
    "sqs": "sqs://orders",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    return [
        text
        for block in blocks(page, "sh")
        for text in block.splitlines()
        if text.startswith("eventsource-fn")
    ]


def pages_with(find):
    """The tutorial's steps build on each other, so test_tutorial.py runs those."""
    pages = [page for page in PAGES if find(page) and page.name != "tutorial.md"]
    return pytest.mark.parametrize("page", pages, ids=lambda it: it.name)


def on_our_servers(text, make_bus):
    for kind, url in URLS.items():
        if url in text:
            bus = make_bus(kind)
            text = text.replace(
                url, f"{bus.url}{'&' if '?' in bus.url else '?'}prefix={bus.prefix}"
            )
    assert "localhost" not in text
    return text


# In a process of its own, one block after another, with `await` allowed as in a notebook.
RUN_BLOCKS = """
import ast, asyncio, json, sys
names = {"__name__": "__main__"}
for block in json.load(sys.stdin):
    if pending := eval(compile(block, "sample", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
        asyncio.run(pending)
"""


@pages_with(lambda page: blocks(page, "python"))
def test_python_samples(page, make_bus):
    samples = on_our_servers(json.dumps(blocks(page, "python")), make_bus)
    command = [sys.executable, "-c", RUN_BLOCKS]
    done = subprocess.run(command, cwd=ROOT, input=samples, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pages_with(commands)
def test_commands(page, make_bus, tmp_path):
    folder = tmp_path if page.name == "README.md" else ROOT
    if folder is tmp_path:
        (folder / "shop.py").write_text(blocks(page, "python")[0])
        (folder / "events.jsonl").write_text(blocks(page, "json")[0])
    if page.name == "deploying.md":
        cli("init", folder := tmp_path)
    for command in on_our_servers("\n".join(commands(page)), make_bus).splitlines():
        arguments = shlex.split(command)[1:]
        if arguments[0] == "run-local" and "://" in command:
            arguments += ["--drain", "--retry-delay", "0"]
        done = cli(*arguments, cwd=folder)
        assert done.out or done.err


def test_the_readme_shows_the_demos_own_output():
    (excerpt,) = blocks(PAGES[0], "text")
    printed = cli("run-local", "examples/orders.py", "--events", "examples/orders.jsonl").out
    assert set(excerpt.splitlines()) <= set(printed.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        headings = re.findall("^#+ (.*)", linked.read_text(), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []
    assert all(json.loads(each) for block in blocks(page, "json") for each in block.splitlines())
