"""The files of the project and of this package, without what is private or only for developers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

from ...app.errors import ConfigurationError
from ...app.text import one_line
from ..generate.sam import MAKEFILE
from ..project import Project
from .output import is_earlier_build

_EXCLUDED_ANYWHERE = (
    ".*",
    "*.env",
    "local.settings.json",
    "samconfig.*",
    "*.tfstate*",
    "*.tfvars*",
    "*.tf",
    "tfplan",
    "*.tfplan",
    "tests",
    "test_*.py",
    "*_test.py",
    "conftest.py",
    "__pycache__",
    "*.pyc",
    "*.egg-info",
    "node_modules",
    "cdk.out",
)
_SECRETS = (
    "*.env.*",
    "env.json",
    "credentials*",
    "secrets.*",
    "*.key",
    "*.p12",
    "*.pfx",
    "id_rsa",
    "id_ecdsa",
    "id_ed25519",
)
_CODE = (".py", ".so")  # Git often ignores code that is generated or compiled.
_EXCLUDED_AT_THE_ROOT = ("build", "dist", "test", "eventsource_fn", "template.y*ml", MAKEFILE)
_UNUSED_IN_FUNCTIONS = ("__main__.py", "cli", "deploy", "testing")


def project_files(project: Project, root: Path) -> tuple[dict[str, Path], list[str]]:
    """The files to pack, and the names of those left out only because they may be secret."""
    excluded = _patterns(project.settings.exclude)
    included = _patterns(project.settings.include)

    def is_excluded(name: str, path: Path) -> bool:
        return not _matches_any(name, included) and (
            _matches_any(path.name, _EXCLUDED_ANYWHERE)
            or _matches_any(name, (*_EXCLUDED_AT_THE_ROOT, *excluded))
            or any((path / each).exists() for each in ("pyvenv.cfg", "conda-meta"))
            or is_earlier_build(path)
        )

    files, ignored = dict(files_under(root, is_excluded)), _ignored_by_git(root)
    withheld = sorted(
        name
        for name, path in files.items()
        if path.suffix not in _CODE
        and not _matches_any(name, [*included, *(f"{it}/*" for it in included)])
        and (ignored.match_file(name) or _looks_secret(path))
    )
    for name in withheld:
        del files[name]
    for name in project.entry.files:
        if (root / name).is_file() and name not in files:
            raise ConfigurationError(f"the app's own file, {name}, is among those left out")
    return files, withheld


def _patterns(texts: list[str]) -> list[str]:
    return [each.removeprefix("./").strip("/") for each in texts]


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, each) for each in patterns)


def _ignored_by_git(root: Path) -> GitIgnoreSpec:
    path = root / ".gitignore"
    text = path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""
    try:
        return GitIgnoreSpec.from_lines(text.splitlines())
    except ValueError as error:
        raise ConfigurationError(f"cannot read .gitignore: {one_line(str(error))}") from None


def _looks_secret(path: Path) -> bool:
    """A `.pem` counts only if it holds a private key, since the app may need a CA's certificate."""
    is_a_key = path.suffix == ".pem" and b"PRIVATE KEY-----" in path.read_bytes()
    return is_a_key or _matches_any(path.name, _SECRETS)


def own_package(*, with_cli: bool) -> dict[str, Path]:
    """This package's files, from where it is installed, since it is not on PyPI."""
    unused = () if with_cli else _UNUSED_IN_FUNCTIONS
    package = Path(__file__).parents[2]
    files = files_under(package, lambda name, path: name in unused or path.name == "__pycache__")
    return {f"{package.name}/{name}": path for name, path in files}


def files_under(
    root: Path, is_excluded: Callable[[str, Path], bool] = lambda *_: False
) -> Iterator[tuple[str, Path]]:
    """Links are followed, as an import would follow them, unless they form a cycle."""
    pending = [("", root, frozenset([root.resolve()]))]
    while pending:
        prefix, folder, above = pending.pop()
        for path in folder.iterdir():
            if is_excluded(name := prefix + path.name, path):
                continue
            if path.is_file():
                yield name, path
            elif path.is_dir() and not any(it.is_relative_to(path.resolve()) for it in above):
                pending.append((f"{name}/", path, above | {path.resolve()}))
