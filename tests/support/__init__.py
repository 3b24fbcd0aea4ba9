import asyncio
import inspect
import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(what):
    """A skip on a user's machine, and a failure in CI, which installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")


async def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.02)
