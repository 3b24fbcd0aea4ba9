"""What a project needs installed. This package is not among it, since it is copied instead."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..app.errors import ConfigurationError
from ..app.variables import PREFIX
from .project import Project, read_pyproject

DISTRIBUTION = "eventsource-fn"

# The dependencies that a function imports. Only the command line needs the others.
_RUNTIME_DEPENDENCIES = ("msgspec", "cronsim")
_EXTRAS_BY_SCHEME = {
    "redis": "redis",
    "amqp": "rabbitmq",
    "kafka": "kafka",
    "sqs|sns|eventbridge|dynamodb": "aws",
    "pubsub|firestore": "gcp",
    "storagequeue|servicebus|azuretable": "azure",
    "http": "http",
}


def project_requirements(project: Project, root: Path) -> tuple[list[str], set[str]]:
    """The project's own lines, and the extras of ours that it or its variables name."""
    lines, extras = [], set()
    for line in _lines(project, root):
        requirement = parse_requirement(line)
        if requirement and canonicalize_name(requirement.name) == DISTRIBUTION:
            extras |= requirement.extras
        elif requirement or not re.search(r"eventsource[-_]fn|^(-e\s*)?\.$", line):
            lines.append(line)
    urls = [v for k, v in project.settings.environment.items() if k.startswith(PREFIX)]
    for schemes, extra in _EXTRAS_BY_SCHEME.items():
        extras |= {extra for url in urls if re.match(f"({schemes})[a-z+]*://", url)}
    return lines, extras


def package_requirements(
    project: Project, extras: Iterable[str], *, with_cli: bool = False
) -> list[str]:
    """What this package needs. Its runtime dependencies are pinned to the installed versions."""
    try:
        listed = [Requirement(each) for each in importlib.metadata.requires(DISTRIBUTION) or ()]
        lines = [f"{name}=={importlib.metadata.version(name)}" for name in _RUNTIME_DEPENDENCIES]
    except importlib.metadata.PackageNotFoundError:
        raise ConfigurationError(
            f"{DISTRIBUTION} must be installed, not only on the path"
        ) from None
    for each in listed:
        marker, each.marker = each.marker, None
        is_named = marker and any(marker.evaluate({"extra": extra}) for extra in extras)
        is_for_cli = with_cli and not marker and each.name not in _RUNTIME_DEPENDENCIES
        if (is_named and "extra" in str(marker)) or is_for_cli:
            lines.append(str(each))
    if any(each.timezone != "UTC" for each in project.app.schedules.values()):
        lines.append("tzdata")  # A small image may have no time zone database.
    return sorted({line for line in lines if not line.startswith(DISTRIBUTION)})


def requirements_file(
    project: Project, root: Path, extras: Iterable[str], *, with_cli: bool = False
) -> str:
    lines, named = project_requirements(project, root)
    lines += package_requirements(project, {*named, *extras}, with_cli=with_cli)
    return "\n".join(
        [f"# {DISTRIBUTION} itself is not on PyPI, so `build` copies it in.", *lines, ""]
    )


def parse_requirement(line: str) -> Requirement | None:
    """None for a path, a URL or an option of pip's."""
    try:
        return Requirement(line)
    except InvalidRequirement:
        return None


def _lines(project: Project, root: Path) -> list[str]:
    if project.settings.dependencies is not None:
        return project.settings.dependencies
    if (path := root / "requirements.txt").is_file():
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeError:
            raise ConfigurationError("cannot read requirements.txt: save it as UTF-8") from None
        # Drop hashes: once one line has a hash, pip demands one for the lines that we add too.
        text = re.sub(r"\\\n|(^|\s)#.*|--hash[= ]\S+", " ", text, flags=re.MULTILINE)
        return [line.strip() for line in text.splitlines() if line.strip()]
    pyproject = read_pyproject(root)
    table = pyproject.get("project", {})
    is_elsewhere = "dependencies" in table.get("dynamic", ())
    if is_elsewhere or ("dependencies" not in table and "poetry" in pyproject.get("tool", {})):
        raise ConfigurationError(
            "pyproject.toml has no [project] dependencies to read: export a requirements.txt"
        )
    return list(table.get("dependencies", ()))
