"""How often, and after how long, a failed message is tried again."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from .errors import ConfigurationError

_LONGEST_DELAY = 60.0


class RetryPolicy(msgspec.Struct, frozen=True):
    max_retries: int = 3
    retry_delay: float = 1.0
    outage_limit: float = 900.0
    max_postponements: int = 100
    of_handlers: Mapping[str, Mapping[str, Any]] = {}  # the fields that each has set for itself

    def __post_init__(self) -> None:
        if not isinstance(self.max_retries, int) or self.max_retries < 0:
            raise ConfigurationError(f"max_retries must be 0 or more, not {self.max_retries!r}")
        if not isinstance(self.retry_delay, int | float) or not 0 <= self.retry_delay < math.inf:
            raise ConfigurationError(
                f"retry_delay must be 0 or more seconds, not {self.retry_delay!r}"
            )
        if not isinstance(self.outage_limit, int | float) or not self.outage_limit >= 0:
            raise ConfigurationError(
                f"outage_limit must be 0 or more seconds, not {self.outage_limit!r}"
            )

        if not isinstance(self.max_postponements, int) or self.max_postponements < 0:
            raise ConfigurationError(
                f"max_postponements must be 0 or more, not {self.max_postponements!r}"
            )

    @property
    def most_retries(self) -> int:
        return max([self.max_retries, *(self.of(name).max_retries for name in self.of_handlers)])

    def of(self, handler: str) -> RetryPolicy:
        own = self.of_handlers.get(handler)
        return msgspec.structs.replace(self, **own) if own else self

    def delay_after(self, attempt: int) -> float:
        """Doubles up to 60 s. A first delay above that is kept as it was asked for."""
        doubled: float = self.retry_delay * 2 ** min(attempt - 1, 64)
        return min(doubled, max(_LONGEST_DELAY, self.retry_delay))

    def delays(self) -> set[float]:
        policies = [self, *map(self.of, self.of_handlers)]
        return {it.delay_after(n) for it in policies for n in range(1, min(it.max_retries, 65) + 1)}


NO_RETRIES = RetryPolicy(max_retries=0, outage_limit=0, max_postponements=0)


def backoff(tries: int, longest: float = 10.0) -> float:
    """The wait before asking a server again that has failed `tries` times running."""
    return min(0.1 * 2.0 ** min(tries - 1, 16), longest)
