"""Read, replay and remove the entries of the dead-letter stream."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence

from msgspec.structs import replace

from ...delivery.letters import DeadLetter
from ...delivery.progress import LETTER_PROGRESS, progress_in
from ...delivery.values import REPLAY_COUNT
from ..letters import progress_field
from ..port import DeadLetterBrowser
from . import scripts, wire
from .client import pairs
from .sender import RedisSender

_PAGE = 200


class RedisDeadLetters(RedisSender, DeadLetterBrowser):
    async def scan(self) -> AsyncGenerator[list[DeadLetter]]:
        dlq = self.names.dlq
        async with self.server.using(f"read {dlq} on") as redis:
            call = redis.execute_command
            # The scan ends here, or it would meet the replayed events that fail again.
            last = await call("XREVRANGE", dlq, "+", "-", "COUNT", 1)
            start = b"-"
            while last and (
                entries := await call("XRANGE", dlq, start, last[0][0], "COUNT", _PAGE)
            ):
                start = b"(" + entries[-1][0]
                yield [wire.letter_of(raw.decode(), pairs(flat)) for raw, flat in entries]

    async def resend(self, letters: Sequence[DeadLetter]) -> None:
        group = self.names.group
        async with self.server.using("replay to") as redis:
            for letter in letters:
                stream = letter.headers.get("dlq_original_stream", self.destination)
                if not letter.group:
                    # Fails if there is no such group: a typo would replay the letter to nobody.
                    await redis.execute_command("XPENDING", stream, group)
                entry_id = letter.headers.get("original_message_id")
                keys = await self.keys_of(redis, stream)
                progress = replace(
                    progress_in(letter.headers.get(LETTER_PROGRESS, "")), replayed=True
                )
                arguments = group, "", entry_id, progress.text()
                if not (entry_id and await scripts.REVIVE.run(redis, keys, *arguments)):
                    copy = wire.copy_for(group, wire.original_of(letter.receipt), letter.event_id)
                    added = wire.encoded({REPLAY_COUNT: "1", **progress_field(letter)})
                    await redis.xadd(stream, copy | added)

    async def remove(self, letters: Sequence[DeadLetter]) -> None:
        async with self.server.using(f"remove from {self.names.dlq} on") as redis:
            await redis.xdel(self.names.dlq, *(letter.position for letter in letters))
