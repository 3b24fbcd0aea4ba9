"""Write an artifact as a zip or a folder. The same files always give the same bytes."""

from __future__ import annotations

import shutil
import zipfile
from pathlib import Path

from ...app.errors import ConfigurationError

_MARKER = ".eventsource-fn-build"  # an empty file in a folder, and the comment of a zip


def is_earlier_build(path: Path) -> bool:
    if not _is_zip(path) or not path.is_file():
        return (path / _MARKER).exists()
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_MARKER), 0))
        return file.read() == _MARKER.encode()


def refuse_to_replace(output: Path) -> None:
    is_taken = not _is_zip(output) and output.exists()
    if is_taken and not is_earlier_build(output) and (output.is_file() or any(output.iterdir())):
        raise ConfigurationError(
            f"{output} exists, and is no earlier build: name a .zip file, or an empty folder"
        )


def write(files: dict[str, Path], output: Path) -> int:
    """Returns its size in bytes."""
    output.parent.mkdir(parents=True, exist_ok=True)
    (_write_zip if _is_zip(output) else _write_folder)(files, output)
    return sum(path.stat().st_size for path in ([output] if _is_zip(output) else files.values()))


def _write_zip(files: dict[str, Path], output: Path) -> None:
    # Under another name at first: an interrupted build must not leave a zip with files missing.
    unfinished = output.with_name(f".{output.name}.part")
    with zipfile.ZipFile(unfinished, "w") as archive:
        archive.comment = _MARKER.encode()
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(name)  # dated 1980
            entry.create_system, entry.external_attr = 3, _mode_of(path) << 16  # as on Unix
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    unfinished.replace(output)


def _write_folder(files: dict[str, Path], output: Path) -> None:
    if is_earlier_build(output):
        shutil.rmtree(output.resolve())
    output.resolve().mkdir(exist_ok=True)
    (output / _MARKER).touch()
    copy_files(files, output)


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
        (folder / name).chmod(_mode_of(path))


def _mode_of(path: Path) -> int:
    """Readable by all, since the function runs as another user. Executables stay executable."""
    return 0o100755 if path.stat().st_mode & 0o100 else 0o100644


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"
