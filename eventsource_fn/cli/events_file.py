"""Read an events file: JSON Lines, a JSON array, or objects one after another."""

from __future__ import annotations

import io
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, NoReturn

from ..app.errors import ConfigurationError
from ..codec.limits import MAX_BYTES, MAX_DEPTH

_CHUNK = 2**16
# Joining files with `cat` leaves their byte order marks in the middle.
_BLANK = re.compile(r"[ \t\r\n\ufeff]*")
# Only where values end matters here, so numbers are not converted. `int` refuses NaN.
_scan = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=int).raw_decode


class EventsFile:
    """Every event of a file that had no syntax error, kept on disk rather than in memory."""

    def __init__(self, spool: IO[bytes], count: int) -> None:
        self._spool = spool
        self.count = count

    def __iter__(self) -> Iterator[bytes]:
        self._spool.seek(0)
        for _ in range(self.count):
            yield self._spool.read(int.from_bytes(self._spool.read(4)))


@contextmanager
def read_events(path: str, stdin_copy: IO[bytes] | None = None) -> Iterator[EventsFile]:
    """`stdin_copy` holds all of standard input, if that has been read already."""
    name = "standard input" if path == "-" else path
    with tempfile.TemporaryFile() as spool:
        count = 0
        if path == "-" and sys.stdin.isatty():
            print("type events, then Ctrl-D", file=sys.stderr)
        try:
            with open(
                (stdin_copy or sys.stdin).fileno() if path == "-" else path,
                "rb",
                closefd=path != "-",
            ) as file:
                encoding = json.detect_encoding(file.peek(4)[:4])
                text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
                for body in Reader(text.read, name).values():
                    spool.write(len(body).to_bytes(4) + body)
                    count += 1
        except OSError as error:
            raise ConfigurationError(f"cannot read {name}: {error.strerror}") from None
        except UnicodeError as error:
            raise ConfigurationError(f"cannot read {name}: {error}") from None
        yield EventsFile(spool, count)


class Reader:
    def __init__(
        self, read: Callable[[int], str], name: str, consequence: str = "Nothing was published."
    ) -> None:
        self._consequence = consequence  # ends each error's message
        self._read = read
        self._name = name
        self._text = ""
        self._at = 0
        self._lines_before = 0

    def values(self) -> Iterator[bytes]:
        while first := self._peek():
            if first == "[":
                yield from self._elements()
            else:
                yield self._value(is_line=True)

    def skip_the_line(self) -> None:
        """After an error, to go on with the next line."""
        while (end := self._text.find("\n", self._at)) < 0:
            self._at = len(self._text)
            if not self._read_more():
                return
        self._at = end

    def _elements(self) -> Iterator[bytes]:
        self._at += 1
        while self._peek() != "]":
            yield self._value(is_line=False)
            if (following := self._peek()) not in (",", "]"):
                self._fail("expected ',' or ']'" if following else "the array has no ']'", self._at)
            self._at += following == ","
        self._at += 1

    def _peek(self) -> str:
        """The next character that is not blank; empty at the end."""
        while True:
            self._at = _BLANK.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self, is_line: bool) -> bytes:
        while True:
            try:
                end = _scan(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                # No token spans lines, so reading on cannot mend an error on an earlier line.
                if "\n" in self._text[error.pos :] or not self._read_more():
                    self._fail_syntax(error)
                continue
            except ValueError:
                self._fail("not valid JSON: it has no NaN or Infinity, so write null", self._at)
            except RecursionError:
                if not is_line:
                    self._fail(f"the event is nested deeper than {MAX_DEPTH} levels", self._at)
                # Its line is the event, which the engine will refuse like one from a broker.
                end = self._text.find("\n", self._at) % (len(self._text) + 1)
            is_over = end < len(self._text) - 2 or self._text[end - 1] == "}"
            if is_over or "\n" in self._text[end:] or not self._read_more():  # `1.` may be `1.5`
                return self._take(end)

    def _take(self, end: int) -> bytes:
        try:
            body = self._text[self._at : end].encode()
        except UnicodeEncodeError as error:
            self._fail("this is not UTF-8: save the file as UTF-8", self._at + error.start)
        if len(body) > MAX_BYTES:
            self._fail_size()
        self._at = end
        return body

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_BYTES + _CHUNK:
            self._fail_size()
        # Doubling keeps the time for one huge value linear.
        more = self._read(max(min(held, MAX_BYTES - held), 2 * _CHUNK))
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _fail_syntax(self, error: json.JSONDecodeError) -> NoReturn:
        problem = (
            error.msg.removesuffix(" at").removesuffix(" starting").replace("Expecting", "expected")
        )
        problem = f"not valid JSON: {problem[0].lower()}{problem[1:]}"
        # A missing brace or comma is noticed only at the next token, which may be lines later.
        before = len(self._text[: error.pos].rstrip())
        if self._text[error.pos : error.pos + 1] in ("{", "") and before > self._at:
            self._fail(problem, before - 1)
        excerpt = self._text[error.pos : error.pos + 20].partition("\n")[0]
        self._fail(f"{problem} at `{excerpt}`" if excerpt else problem, error.pos)

    def _fail_size(self) -> NoReturn:
        self._fail(f"the event is larger than {MAX_BYTES >> 20} MiB", self._at)

    def _fail(self, problem: str, position: int) -> NoReturn:
        number = self._lines_before + self._text.count("\n", 0, position) + 1
        self._at = max(position, self._at)
        raise ConfigurationError(f"{self._name}, line {number}: {problem}. {self._consequence}")
