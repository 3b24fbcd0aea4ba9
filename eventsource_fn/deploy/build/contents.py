"""Which files an artifact has, for each platform."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import msgspec

from ...app.errors import ConfigurationError
from ..generate import azure, gcp, kubernetes
from ..project import Project
from .output import copy_files, refuse_to_replace, write
from .sources import files_under, own_package, project_files
from .wheels import install_wheels

_MAX_LAMBDA_BYTES = 250 * 2**20  # unpacked


class Built(msgspec.Struct, frozen=True):
    file_count: int
    size: int
    is_compiled: bool
    withheld: list[str]


def build(project: Project, root: Path, target: str, output: Path) -> Built:
    refuse_to_replace(output)
    with tempfile.TemporaryDirectory() as scratch:
        own, libraries = Path(scratch, "own"), Path(scratch, "libraries")
        sources, withheld = project_files(project, root)
        copy_files(sources, own)
        copy_files(own_package(with_cli=target == "kubernetes"), libraries)
        for name, text in _entry_files(project, root, target).items():
            _add_entry_file(own / name, text, project)
        is_compiled = False
        if target == "lambda":
            install_wheels(project, root, libraries)
            is_compiled = _compile(project.settings.python_version, libraries, own)
        files = dict(files_under(libraries)) | dict(files_under(own))
        if target == "lambda":
            _refuse_too_large(files)
        return Built(len(files), write(files, output), is_compiled, withheld)


def _entry_files(project: Project, root: Path, target: str) -> dict[str, str]:
    if target == "lambda":
        code = project.entry.code("from eventsource_fn.runtimes.aws import lambda_handler")
        return {"handler.py": f"{code}\nhandler = lambda_handler(app)\n"}
    platform = {"gcp": gcp, "azure": azure, "kubernetes": kubernetes}[target]
    files: dict[str, str] = platform.source_files(project, root)
    return files


def _add_entry_file(path: Path, text: str, project: Project) -> None:
    """The platform dictates this file's name, and the project may have a file of that name."""
    path.parent.mkdir(exist_ok=True)
    if not path.exists() or path.name == "requirements.txt":
        path.write_text(text, "utf-8", newline="\n")
    elif path.suffix != ".py" or b"eventsource_fn.runtimes" in path.read_bytes():
        return  # The user's own entry point, or what `generate` has written.
    elif path.name == project.entry.file:
        path.write_bytes(path.read_bytes() + b"\n\n" + text.encode())
    else:
        raise ConfigurationError(
            f"the platform needs the name {path.name} for its entry point: rename that file, or "
            "add it to `exclude` in [tool.eventsource-fn]"
        )


def _compile(version: str, libraries: Path, own: Path) -> bool:
    """Lambda's disk is read-only, so without bytecode every cold start compiles afresh."""
    is_this_one = version == f"3.{sys.version_info.minor}" and sys.implementation.name == "cpython"
    python = sys.executable if is_this_one else shutil.which(f"python{version}")
    if python is None:
        return False
    # The project's own files may be edited in Lambda's console, so Python must
    # check their bytecode against the source on import.
    for folder, mode in ((libraries, "unchecked-hash"), (own, "checked-hash")):
        paths = "-s", str(folder), "-p", "/var/task", str(folder)
        command = python, "-I", "-m", "compileall", "-qq", "--invalidation-mode", mode, *paths
        # Ignore its status: it fails on a `.py` file that is not Python, but compiles the rest.
        subprocess.run(command, capture_output=True, check=False)  # noqa: S603
    return os.path.isdir(libraries / "eventsource_fn/__pycache__")


def _refuse_too_large(files: dict[str, Path]) -> None:
    sizes: Counter[str] = Counter()
    for name, path in files.items():
        sizes[name.partition("/")[0]] += path.stat().st_size
    if sizes.total() > _MAX_LAMBDA_BYTES:
        largest = ", ".join(f"{name} ({size >> 20} MiB)" for name, size in sizes.most_common(3))
        raise ConfigurationError(
            f"it would unpack to {sizes.total() >> 20} MiB, and Lambda takes 250. The largest are "
            f"{largest}; `exclude` in [tool.eventsource-fn] leaves the project's files out"
        )
