"""Install a project's dependencies as wheels for Lambda's platform, whatever this one is."""

from __future__ import annotations

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ...app.errors import ConfigurationError
from ...app.text import one_line
from ..project import Project, Settings
from ..requirements import (
    DISTRIBUTION,
    package_requirements,
    parse_requirement,
    project_requirements,
)


def install_wheels(project: Project, root: Path, folder: Path) -> None:
    settings = project.settings
    lines, extras = project_requirements(project, root)
    lines += package_requirements(project, extras - {"aws"})  # Lambda's runtime has boto3.
    lines = [it for line in lines if (it := _line_for_lambda(line, settings, root))]
    with tempfile.TemporaryDirectory() as scratch:
        lines.append(_placeholder(Path(scratch)).as_uri())
        installed = Path(scratch, "installed")
        while True:
            _run_pip(lines, settings, root, installed)
            if not (missed := _missing_requirements(lines, settings, installed)):
                break
            lines += missed
            shutil.rmtree(installed)
        # These hold paths of this machine, so no two builds would be the same.
        shutil.rmtree(installed / "bin", ignore_errors=True)
        for name in ("RECORD", "direct_url.json"):
            for path in installed.glob(f"*.dist-info/{name}"):
                path.unlink()
        shutil.copytree(installed, folder, dirs_exist_ok=True)


def _line_for_lambda(line: str, settings: Settings, root: Path) -> str | None:
    """The line as pip should get it, or None if its marker rules Lambda out."""
    if included := re.fullmatch(r"(-[rc]|--requirement|--constraint)[= ]\s*([^:]+)", line):
        return f"{included[1]} {(root / included[2]).as_uri()}"
    if (requirement := parse_requirement(line)) is None:
        return re.sub(r"^(-e|--editable)[= ]\s*", "", line)  # An editable install is only a link.
    return _without_marker(requirement) if _applies(requirement, settings, "") else None


def _missing_requirements(lines: list[str], settings: Settings, installed: Path) -> list[str]:
    """What Lambda needs but pip skipped: it evaluates indirect markers for this machine."""
    found = importlib.metadata.distributions(path=[str(installed)])
    needs = {canonicalize_name(each.name): each.requires or () for each in found}
    pending, seen, missed = [it for it in map(parse_requirement, lines) if it], set(), set()
    pending += [Requirement(name) for name in needs]
    while pending:
        name = canonicalize_name((wanted := pending.pop()).name)
        if name not in needs:
            missed.add(_without_marker(wanted))
        for extra in {"", *wanted.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                indirect = map(Requirement, needs.get(name, ()))
                pending += [it for it in indirect if _applies(it, settings, extra)]
    return sorted(missed - set(lines))


def _applies(requirement: Requirement, settings: Settings, extra: str) -> bool:
    environment = {
        "extra": extra,
        "python_version": settings.python_version,
        "python_full_version": f"{settings.python_version}.99",
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "platform_machine": _machine(settings),
        "platform_system": "Linux",
        "sys_platform": "linux",
        "os_name": "posix",
    }
    return requirement.marker is None or requirement.marker.evaluate(environment)


def _without_marker(requirement: Requirement) -> str:
    requirement.marker = None
    return str(requirement)


def _machine(settings: Settings) -> str:
    return "aarch64" if settings.arch == "arm64" else "x86_64"


def _placeholder(folder: Path) -> Path:
    """An empty wheel in this package's name.

    A library of the user's may depend on this package. pip would then ask PyPI, where the name is
    anyone's to take.
    """
    version = importlib.metadata.version(DISTRIBUTION)
    stem = f"eventsource_fn-{version}"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {DISTRIBUTION}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"{stem}.dist-info/{name}", text)
    return path


def _run_pip(lines: list[str], settings: Settings, root: Path, folder: Path) -> None:
    version, machine = settings.python_version, _machine(settings)
    newest_glibc = 26 if version == "3.11" else 34  # Amazon Linux 2, and 2023
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(newest_glibc, 4, -1)]
    (listed := folder.with_name("requirements.txt")).write_text("\n".join(lines), "utf-8-sig")
    command = [
        sys.executable,
        "-I",
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "--target",
        str(folder),
        "--no-compile",
        "--only-binary=:all:",
        "--no-input",
        "--implementation=cp",
        f"--python-version={version}",
        f"--requirement={listed}",
        *(f"--platform={each}" for each in (*platforms, f"manylinux2014_{machine}")),
    ]
    done = subprocess.run(  # noqa: S603
        command, cwd=root, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        errors = re.findall(r"(?im)^error: (.*?)(?: \(from versions.*)?$", done.stderr)
        reason = one_line("; ".join(errors[:2]) or done.stderr[-400:], 500)
        raise ConfigurationError(
            f"cannot get wheels for Python {version} on Lambda's {settings.arch}: {reason}"
        )
