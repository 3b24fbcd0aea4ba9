"""`eventsource-fn init`, `generate` and `build`."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from ..app.application import manifest_of
from ..app.errors import ConfigurationError
from ..app.text import one_line
from ..deploy.generate import TARGETS
from ..deploy.generate import generate as files_for
from ..deploy.project import PYTHON_VERSIONS, Project, read_settings
from . import options
from .loading import entry_of, find_app, supply_variables

_runtime_options = options.stack(
    click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable; repeatable."),
    click.option(
        "--python-version", type=click.Choice(PYTHON_VERSIONS), help="[default: this Python's]"
    ),
    click.option("--arch", type=click.Choice(["x86_64", "arm64"]), help="[default: x86_64]"),
)


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
def init(folder: Path) -> None:
    """Start a project that runs, passes its tests and deploys. Nothing is overwritten."""
    from ..deploy.generate.starter import write_starter

    with _writing():
        names = write_starter(folder)
    click.echo(f"wrote {', '.join(names)}\n\nnext:")
    if folder != Path():
        click.echo(f"  cd {one_line(shlex.quote(str(folder)))}")
    click.echo("  eventsource-fn run-local app.py --events events.jsonl")


@click.command()
@click.argument("reference", metavar="APP")
@click.option("--target", required=True, type=click.Choice(list(TARGETS)))
@click.option(
    "--output", type=Path, metavar="PATH", help="A file; for azure and kubernetes, a folder."
)
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if --output is out of date.")
@click.option(
    "--trigger",
    "triggers",
    multiple=True,
    metavar="KIND[=ARN]",
    help="sqs, eventbridge, sns, s3, kinesis, dynamodb, msk or mq; pubsub; storagequeue, "
    "servicebus or eventhubs. Repeatable.",
)
@click.option("--memory", type=int, metavar="MB", help="[default: 512]")
@click.option(
    "--timeout", type=click.IntRange(1), metavar="SECONDS", help="[default: from the handlers']"
)
@click.option(
    "--allow",
    multiple=True,
    metavar="ACTION[,ACTION]=ARN",
    help="A further permission; repeatable.",
)
@click.option("--alarm-email", metavar="ADDRESS", help="Who hears of dead letters.")
@click.option("--image", metavar="NAME", help="For kubernetes.  [default: the app's name]")
@click.option(
    "--keda",
    is_flag=False,
    flag_value="http://prometheus-operated.monitoring:9090",
    metavar="[URL]",
    help="For kubernetes: scale on the backlog, as this Prometheus has it.",
)
@_runtime_options
def generate(
    reference: str,
    target: str,
    output: Path | None,
    check: bool,
    allow: tuple[str, ...],
    **flags: Any,
) -> None:
    """Derive a deployment, or a description, from the app's code.

    Each flag can also be a key of [tool.eventsource-fn] in pyproject.toml.
    """
    pairs = [_pair(each, "--allow", "ACTION=ARN") for each in allow]
    flags["permissions"] = [{"actions": a.split(","), "resources": [r]} for a, r in pairs]
    is_a_folder = target in ("azure", "kubernetes")
    folder = (
        Path() if output is None else output if is_a_folder or output.is_dir() else output.parent
    )
    project = _project(reference, flags)
    if folder.resolve().is_relative_to(Path.cwd()):
        project = replace(project, path=Path(os.path.relpath(".", folder)).as_posix())
    (first, text), *others = files_for(project, Path.cwd(), target).items()
    if output is None:
        if check or is_a_folder:
            raise ConfigurationError(
                f"{'--check' if check else f'--target {target}'} needs --output PATH"
            )
        click.echo(text, nl=False)
        for name, wanted in others:
            if not _is_current(Path(name), wanted):
                click.echo(f"note: `sam build` also needs {name}, which --output writes", err=True)
        return
    named = None if folder == output else output
    paths = {named or folder / first: text} | {folder / name: it for name, it in others}
    if check:
        _check(paths)
    else:
        _write(paths, named)


@click.command()
@click.argument("reference", metavar="APP")
@click.option("--output", required=True, type=Path, metavar="FILE.zip", help="Or else a folder.")
@click.option(
    "--target",
    type=click.Choice(["lambda", "gcp", "azure", "kubernetes"]),
    default="lambda",
    show_default=True,
)
@_runtime_options
def build(reference: str, output: Path, target: str, **flags: Any) -> None:
    """Pack the project in this folder for deployment. On Lambda, the handler is handler.handler."""
    from ..deploy.build.contents import build as pack

    project = _project(reference, flags)
    with _writing():
        built = pack(project, Path.cwd(), target, output)
    version = project.settings.python_version
    click.echo(
        f"wrote {one_line(str(output))}: {built.file_count:,} files, {built.size / 1e6:.1f} MB"
    )
    if built.withheld:
        click.echo(
            f"note: left out, as ignored by git or perhaps secret: "
            f"{one_line(', '.join(built.withheld), 400)}; `include` in pyproject.toml keeps a file",
            err=True,
        )
    if target == "lambda" and not built.is_compiled:
        click.echo(
            f"note: with python{version} on the path, it would hold bytecode, and start faster",
            err=True,
        )


def _project(reference: str, flags: dict[str, Any]) -> Project:
    flags["variables"] = dict(_pair(each, "--env", "NAME=VALUE") for each in flags.pop("env"))
    settings = read_settings(Path.cwd(), flags)
    supply_variables(settings.environment)
    with redirect_stdout(sys.stderr):  # What the app prints is no part of a generated file.
        module, name = find_app(reference)
    return Project(manifest_of(getattr(module, name)), entry_of(module, name), settings)


def _pair(text: str, flag: str, form: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise ConfigurationError(f"{flag} takes {form}, not {one_line(text)}")
    return name, value


def _is_current(path: Path, text: str) -> bool:
    """Compared as text, since Git may have changed the line endings."""
    return path.is_file() and path.read_text("utf-8-sig", errors="replace") == text


def _check(paths: dict[Path, str]) -> None:
    for path in (stale := [path for path, text in paths.items() if not _is_current(path, text)]):
        click.echo(
            f"{one_line(str(path))} is out of date: run this again without --check", err=True
        )
    raise click.exceptions.Exit(1 if stale else 0)


def _write(paths: dict[Path, str], named: Path | None) -> None:
    """Replace only generated files, or the one that --output names if it holds no code."""
    from ..deploy.generate.text import NOTICE  # It imports PyYAML, which most commands do not need.

    with _writing():
        existing = [it for it in paths if it.is_file() and (it != named or _is_code(it))]
        ours = [path for path in existing if NOTICE.encode() in path.read_bytes()]
        # JSON cannot hold the notice, so it counts as ours if it stands beside a file that does.
        for path in existing:
            if path not in ours and not (ours and path.suffix == ".json"):
                raise ConfigurationError(
                    f"{path} was not written by generate: move it, or choose another --output"
                )
        for path, text in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8", newline="\n")
    click.echo(f"wrote {one_line(', '.join(map(str, paths)), 1000)}", err=True)


def _is_code(path: Path) -> bool:
    is_infrastructure = re.search(rb'(?m)^\s*"?Resources"?\s*:|^resource "', path.read_bytes())
    return path.suffix == ".py" or bool(is_infrastructure)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"cannot use {error.filename}: {error.strerror}") from None
