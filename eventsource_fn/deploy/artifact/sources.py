"""The files of the project and of this package, without what is private or only for developers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ...app.errors import ConfigurationError
from ..generate.sam import MAKEFILE
from ..project import Project
from .output import is_earlier_build

_LEFT_OUT_ANYWHERE = (
    *(".*", "*.env", "local.settings.json", "samconfig.*", "*.tfstate*", "*.tfvars*", "*.tf"),
    *("tests", "test_*.py", "*_test.py", "conftest.py"),
    *("__pycache__", "*.pyc", "*.egg-info", "node_modules", "cdk.out"),
)
_LEFT_OUT_AT_THE_TOP = ("build", "dist", "test", "eventsource_fn", "template.y*ml", MAKEFILE)
_NOT_IN_A_FUNCTION = ("__main__.py", "cli", "deploy", "testing")


def project_files(project: Project, root: Path) -> dict[str, Path]:
    theirs = [each.removeprefix("./").strip("/") for each in project.settings.exclude]

    def is_left_out(name: str, path: Path) -> bool:
        return (
            any(fnmatchcase(path.name, each) for each in _LEFT_OUT_ANYWHERE)
            or any(fnmatchcase(name, each) for each in (*_LEFT_OUT_AT_THE_TOP, *theirs))
            or any((path / each).exists() for each in ("pyvenv.cfg", "conda-meta"))
            or is_earlier_build(path)
        )

    files = dict(files_under(root, is_left_out))
    for name in project.entry.files:
        if (root / name).is_file() and name not in files:
            raise ConfigurationError(f"the app's own file, {name}, is among those left out")
    return files


def own_package(*, has_commands: bool) -> dict[str, Path]:
    """From wherever it was imported, since it is not on PyPI."""
    unused = () if has_commands else _NOT_IN_A_FUNCTION
    package = Path(__file__).parents[2]
    files = files_under(package, lambda name, path: name in unused or path.name == "__pycache__")
    return {f"{package.name}/{name}": path for name, path in files}


def files_under(
    root: Path, is_left_out: Callable[[str, Path], bool] = lambda *_: False
) -> Iterator[tuple[str, Path]]:
    """Links are followed, as an import would follow them, but not round in a circle."""
    pending = [("", root, frozenset([root.resolve()]))]
    while pending:
        prefix, folder, above = pending.pop()
        for path in folder.iterdir():
            if is_left_out(name := prefix + path.name, path):
                continue
            if path.is_file():
                yield name, path
            elif path.is_dir() and not any(it.is_relative_to(path.resolve()) for it in above):
                pending.append((f"{name}/", path, above | {path.resolve()}))
