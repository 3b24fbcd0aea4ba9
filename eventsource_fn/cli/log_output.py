"""A worker's output: with `json`, every line of it is an object, whoever has written it."""

from __future__ import annotations

import atexit
import io
import json
import logging
import sys
import threading
from contextlib import suppress
from typing import TextIO

from .. import logs

_LONGEST_LINE = 2**20


def prepare(log_format: str, is_shared: bool) -> None:
    """Before the app is imported, so that it can still set up logging in its own way."""
    formatter = logs.formatter_for(log_format)
    if log_format == "json":
        sys.stdout = _JsonLines(sys.stdout, "stdout", formatter, is_shared)
        sys.stderr = _JsonLines(sys.stderr, "stderr", formatter, is_shared)
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(formatter)


def line_of(log_format: str, text: str) -> str:
    """For a signal handler, which cannot wait for logging's lock."""
    return logs.formatter_for(log_format).format(_record("eventsource_fn", logging.ERROR, text))


def _record(name: str, level: int, text: str) -> logging.LogRecord:
    return logging.LogRecord(name, level, "", 0, text, None, None)


class _JsonLines(io.TextIOWrapper):
    def __init__(
        self, stream: TextIO, name: str, formatter: logging.Formatter, is_shared: bool
    ) -> None:
        file = open(stream.fileno(), "wb", closefd=False)  # noqa: SIM115
        super().__init__(file, "utf-8", "backslashreplace")
        self._name = name
        self._formatter = formatter
        self._is_shared = is_shared
        self._unended: dict[int, str] = {}  # by thread, since `print` writes the end by itself
        self._lock = threading.RLock()
        atexit.register(
            lambda: self.write("".join(f"{self._unended.pop(it)}\n" for it in list(self._unended)))
        )

    def write(self, text: str) -> int:
        thread = threading.get_ident()
        *lines, rest = (self._unended.pop(thread, "") + text).split("\n")
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
        elif rest:
            self._unended[thread] = rest
        if whole := "".join(f"{self._as_json(line)}\n" for line in lines if line.strip()):
            with self._lock:
                self._exclude_other_processes(True)
                try:
                    super().write(whole)
                    self.flush()
                finally:
                    self._exclude_other_processes(False)
        return len(text)

    def _as_json(self, line: str) -> str:
        with suppress(ValueError, RecursionError):
            if line.startswith("{") and json.loads(line, parse_constant=int):
                return line
        level = logging.INFO if self._name == "stdout" else logging.WARNING
        return self._formatter.format(_record(self._name, level, line))

    def _exclude_other_processes(self, is_on: bool) -> None:
        """A pipe keeps only the first few kilobytes of a write together."""
        if self._is_shared:
            import fcntl

            with suppress(OSError):
                fcntl.lockf(self.fileno(), fcntl.LOCK_EX if is_on else fcntl.LOCK_UN)
