"""Find out whether an app's handlers can safely run twice."""

from __future__ import annotations

import asyncio
import copy
import difflib
import inspect
import pprint
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from ..app.application import App, manifest_of
from ..app.context import Context
from ..app.errors import RetryLater
from ..concurrency.threads import is_in_event_loop
from .bodies import Body, message_of
from .delivery import FROM_LIFESPAN, Overrides, deliver_async

Snapshot = Callable[[Any], object]


def assert_idempotent(
    app: App,
    *bodies: Body,
    snapshot: Snapshot,
    state: Callable[[], object] | None = None,
    overrides: Overrides = None,
) -> None:
    """Deliver the events once, then twice, then with each handler cut off after its side effect.

    Each run has a fresh state: from `state()`, or else from the app's lifespan.
    `snapshot(state)`, plain or async, must come out the same after each.
    """
    __tracebackhide__ = True
    if is_in_event_loop():
        raise RuntimeError("call assert_idempotent from a plain test, not an async one")
    messages = [message_of(body) for body in bodies]  # Once, so that every run has the same ids.
    once = asyncio.run(_snapshot_after(app, messages, snapshot, state, overrides))
    for what, variant, sent in (
        ("every event was delivered twice", app, messages * 2),
        ("each handler failed once after its side effect", _failing_once(app), messages),
    ):
        found = asyncio.run(_snapshot_after(variant, sent, snapshot, state, overrides))
        if found != once:
            before, after = (pprint.pformat(each, width=60).splitlines() for each in (once, found))
            difference = "\n".join(difflib.ndiff(before, after))
            raise AssertionError(f"the state differs (- once, + now) when {what}:\n{difference}")


async def _snapshot_after(
    app: App,
    messages: Sequence[Body],
    snapshot: Snapshot,
    make_state: Callable[[], object] | None,
    overrides: Overrides,
) -> object:
    async with AsyncExitStack() as stack:
        if make_state:
            state = given = make_state()
        else:
            given, states = FROM_LIFESPAN, []
            # Held open here, so that the snapshot is taken before they exit.
            for lifespan in manifest_of(app).lifespans:
                states.append(await lifespan.enter(_stay))
                stack.push_async_callback(lifespan.leave, _stay)
            state = states[0] if states else None
        # An ordered source, so that no retry changes the order of a key's events.
        result = await deliver_async(
            app, *messages, state=given, overrides=overrides, broker="kafka"
        )
        if result.dead_letters:
            letter = result.dead_letters[0]
            raise AssertionError(
                f"{letter.event_type} {letter.event_id} was dead-lettered: "
                f"{letter.error_type}: {letter.error_message}"
            )
        if "acked" not in result.outcomes:
            raise AssertionError("no handler took any of these events")
        found = snapshot(state)
        return copy.deepcopy(await found if inspect.isawaitable(found) else found)


async def _stay(_: object) -> None:
    pass


def _failing_once(app: App) -> App:
    failed: set[tuple[str, str]] = set()

    async def fail_afterwards(
        event: object, ctx: Context, call_next: Callable[[], Awaitable[None]]
    ) -> None:
        await call_next()
        if (ctx.handler, ctx.event_id) not in failed:
            failed.add((ctx.handler, ctx.event_id))
            raise RetryLater(0)  # It runs again, whatever its `max_retries` is.

    variant = copy.copy(app)
    variant._middleware, variant._manifest = [fail_afterwards, *app._middleware], None
    return variant
