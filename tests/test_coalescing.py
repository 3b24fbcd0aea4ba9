import asyncio
import hashlib
import random
import uuid

import pytest

from eventsource_fn.app.ids import default_id, derived_id
from eventsource_fn.brokers.merging import Merger
from eventsource_fn.concurrency.coalescing import Coalescer


async def pause(rng):
    for _ in range(rng.randrange(6)):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(30))
async def test_each_caller_gets_its_own_result_and_only_once_it_is_written(seed):
    rng, written, under_way = random.Random(seed), [], []

    async def write(items):
        under_way.append(items)
        assert len(under_way) <= 2
        try:
            await pause(rng)
        finally:
            under_way.remove(items)
        written.extend(items)
        return [ValueError(it) if it % 7 == 0 else -it for it in items]

    async def call(number):
        await pause(rng)
        try:
            result = await coalescer.submit(number)
        except ValueError as error:
            result = error.args
        assert number in written
        return result

    coalescer = Coalescer(write)
    tasks = {number: asyncio.create_task(call(number)) for number in range(60)}
    for number in rng.sample(range(60), 10):
        await pause(rng)
        tasks.pop(number).cancel()
    results = await asyncio.wait_for(asyncio.gather(*tasks.values()), 5)
    assert results == [(it,) if it % 7 == 0 else -it for it in tasks]
    assert len(written) == len(set(written))


async def test_a_write_that_hangs_holds_up_no_other_and_is_dropped_once_nobody_waits_for_it():
    async def write(items):
        if "hangs" in items:
            await asyncio.Future()
        return items

    coalescer = Coalescer(write)
    for _ in range(3):
        hanging = asyncio.create_task(coalescer.submit("hangs"))
        await asyncio.sleep(0.01)
        assert await asyncio.wait_for(coalescer.submit("next"), 5) == "next"
        hanging.cancel()


async def test_an_exception_that_cannot_be_copied_still_reaches_its_caller():
    class OddError(Exception):
        def __init__(self, message, cause):
            super().__init__(message)

    async def write(items):
        raise OddError("away", None)

    with pytest.raises(OddError):
        await Coalescer(write).submit("a")


async def test_a_failed_write_gives_each_caller_an_exception_of_its_own():
    async def write(items):
        raise OSError("away")

    coalescer = Coalescer(write)
    first, second = await asyncio.gather(*map(coalescer.submit, "ab"), return_exceptions=True)
    assert first is not second
    assert repr(first) == repr(second) == "OSError('away')"


@pytest.mark.parametrize("seed", range(20))
async def test_merged_requests_keep_to_the_limits_and_a_refused_entry_fails_only_its_caller(seed):
    rng, taken = random.Random(seed), []

    async def request(entries):
        assert 0 < len(entries) <= 10
        assert sum(size for *_, size in entries) <= 100
        if any(caller % 9 == 0 for caller, *_ in entries):
            raise ValueError("refused")
        taken.extend(entries)
        return [entry[:2] for entry in entries]

    merger = Merger(request, lambda error: isinstance(error, ValueError), 10, 100)
    parts = [
        [(caller, at, rng.randint(1, 10)) for at in range(rng.choice([1, 1, 1, 3, 10]))]
        for caller in range(40)
    ]
    sends = (merger.send(part, sum(size for *_, size in part)) for part in parts)
    results = await asyncio.gather(*sends, return_exceptions=True)
    good = [part for part in parts if part[0][0] % 9]
    assert [it for it in results if not isinstance(it, ValueError)] == [
        [entry[:2] for entry in part] for part in good
    ]
    assert sorted(taken) == [entry for part in good for entry in part]


def test_ids_are_the_uuids_that_the_standard_library_would_write():
    rng, namespace = random.Random(1), uuid.UUID("6f1b7c0e-52d4-4b0a-9a57-0c1e6d3f8a21").bytes
    for _ in range(300):
        parts = [rng.randbytes(rng.randrange(12)) for _ in range(rng.randrange(4))]
        digest = hashlib.sha256(namespace + b"".join(b"%d:" % len(it) + it for it in parts))
        assert derived_id(*parts) == str(uuid.UUID(bytes=digest.digest()[:16], version=5))
        assert str(uuid.UUID(text := default_id(), version=4)) == text
