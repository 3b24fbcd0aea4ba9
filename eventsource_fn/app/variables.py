"""The environment's variables that we read."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable

from .text import one_line

PREFIX = "EVENTSOURCE_FN_"
BROKER = f"{PREFIX}BROKER"
DEAD_LETTERS = f"{PREFIX}DEAD_LETTERS"
DEDUPE_STORE = f"{PREFIX}DEDUPE_STORE"
EMIT_TO = f"{PREFIX}EMIT_TO"
HTTP_ORIGINS = f"{PREFIX}HTTP_ORIGINS"
HTTP_TOKEN = f"{PREFIX}HTTP_TOKEN"
LOG_FORMAT = f"{PREFIX}LOG_FORMAT"
PARTIAL_BATCH = f"{PREFIX}PARTIAL_BATCH"
TIMEOUT = f"{PREFIX}TIMEOUT"  # for the platforms that do not tell a function its own

EMIT_TO_NAMES = (EMIT_TO, "K_SINK")  # Knative sets the second.
_KNOWN = [
    BROKER,
    DEAD_LETTERS,
    DEDUPE_STORE,
    EMIT_TO,
    HTTP_ORIGINS,
    HTTP_TOKEN,
    LOG_FORMAT,
    PARTIAL_BATCH,
    TIMEOUT,
]


def default_emit_to() -> str | None:
    return next(filter(None, map(os.environ.get, EMIT_TO_NAMES)), None)


def unknown_among(names: Iterable[str]) -> dict[str, str]:
    """Those that look like ours and are not, each with the nearest one that is."""
    ours = (it for it in names if it.upper().startswith(PREFIX) and it not in _KNOWN)
    if not (unknown := [it for it in ours if not it.startswith(f"{PREFIX}TEST_")]):
        return {}
    from difflib import get_close_matches

    return {it: get_close_matches(it[:100].upper(), _KNOWN, 1, 0)[0] for it in unknown}


def warn_of_unknown() -> None:
    for name, nearest in unknown_among(os.environ).items():
        logging.getLogger("eventsource_fn").warning(
            "the variable %s has no effect; is %s meant?", one_line(name), nearest
        )
