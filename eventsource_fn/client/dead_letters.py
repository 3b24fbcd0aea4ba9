"""Inspect and recover a group's dead letters."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from typing import Self

import msgspec

from .. import brokers
from ..app.errors import ConfigurationError
from ..engine.values import DeadLetter


class Selection(msgspec.Struct, frozen=True):
    ids: Collection[str] = ()
    event_type: str | None = None
    handler: str | None = None
    error: str | None = None

    def matches(self, letter: DeadLetter) -> bool:
        if self.ids and letter.event_id not in self.ids and letter.position not in self.ids:
            return False
        errors = [letter.error_type, letter.error_message]
        errors += [text for each in letter.failures for text in (each.error_type, each.message)]
        return (
            self.event_type in (None, letter.event_type)
            and (self.handler is None or self.handler in letter.handlers)
            and (self.error is None or any(self.error.lower() in text.lower() for text in errors))
        )


Progress = Callable[[Sequence[DeadLetter]], object]


class DeadLetters:
    """`async with DeadLetters(url, group="orders") as dlq:` does what `eventsource-fn dlq` does.

    Ids are event ids or positions. `error` matches part of an error's type or message.
    """

    def __init__(
        self,
        url: str,
        *,
        group: str = "",
        prefix: str | None = None,
        dlq: str | None = None,
        source: str | None = None,
    ) -> None:
        self._group = group
        self.other_groups: set[str] = set()  # those whose letters have been passed over
        self.has_seen_any = False  # of any group, matching or not
        sources = (source,) if source else ()
        settings = brokers.settings_for(url, prefix, group=group, dlq=dlq, sources=sources)
        self._address = settings.address
        self._queue = brokers.make_dead_letter_browser(settings)
        if not group and settings.address.scheme != "sqs":
            raise ConfigurationError("name the group whose dead letters you want: the app's name")

    @property
    def place(self) -> str:
        """Where the letters are looked for."""
        return f"{self._queue.dlq} on {self._address}"

    async def __aenter__(self) -> Self:
        try:
            await self._queue.connect()
        except BaseException:
            await self._queue.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._queue.close()

    async def list(
        self,
        *ids: str,
        event_type: str | None = None,
        handler: str | None = None,
        error: str | None = None,
    ) -> AsyncGenerator[DeadLetter]:
        """Yield the matching dead letters, and leave every one in place."""
        selection = Selection(set(ids), event_type, handler, error)
        async with aclosing(self._queue.scan()) as pages:
            async for page in pages:
                for letter in self._matching(page, selection):
                    yield letter

    async def show(self, id: str) -> DeadLetter:
        """The latest dead letter with this id. Raises `KeyError` if there is none."""
        if found := [letter async for letter in self.list(id)]:
            return found[-1]
        raise KeyError(id)

    async def replay(
        self,
        *ids: str,
        all: bool = False,
        event_type: str | None = None,
        handler: str | None = None,
        error: str | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Deliver them to this group again, and return how many. Those that cannot be, stay."""
        selection = _selection(ids, all, event_type, handler, error)
        return await self._remove(selection, dry_run, progress, resend=True)

    async def purge(
        self,
        *ids: str,
        all: bool = False,
        event_type: str | None = None,
        handler: str | None = None,
        error: str | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Remove them for good, and return how many."""
        selection = _selection(ids, all, event_type, handler, error)
        return await self._remove(selection, dry_run, progress, resend=False)

    async def _remove(
        self, selection: Selection, dry_run: bool, progress: Progress | None, resend: bool
    ) -> int:
        count = 0
        async with aclosing(self._queue.scan()) as pages:
            async for page in pages:
                matching = self._matching(page, selection)
                letters = [each for each in matching if not (resend and each.not_replayable)]
                if letters and not dry_run:
                    # In this order, being killed in between repeats an event but loses none.
                    if resend:
                        await self._queue.resend(letters)
                    await self._queue.remove(letters)
                count += len(letters)
                if progress and matching:
                    progress(matching)
        return count

    def _matching(self, page: Sequence[DeadLetter], selection: Selection) -> Sequence[DeadLetter]:
        self.has_seen_any |= bool(page)
        # Groups can share a DLQ. A letter that names none may be this one's.
        ours = [each for each in page if not self._group or each.group in ("", self._group)]
        if len(ours) < len(page):
            self.other_groups |= {each.group for each in page} - {"", self._group}
        return [letter for letter in ours if selection.matches(letter)]


def _selection(ids: Sequence[str], everything: bool, *filters: str | None) -> Selection:
    if bool(ids) == everything:
        raise ConfigurationError("give either the ids of dead letters, or all=True")
    return Selection(set(ids), *filters)
