"""How often, and after how long, a failed message is tried again."""

import math

import msgspec

from .errors import ConfigurationError

_LONGEST_DELAY = 60.0


class RetryPolicy(msgspec.Struct, frozen=True):
    max_retries: int = 3
    retry_delay: float = 1.0
    outage_limit: float = 900.0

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

    def delay_after(self, attempt: int) -> float:
        """Doubles up to 60 s. A first delay above that is kept as it was asked for."""
        doubled: float = self.retry_delay * 2 ** min(attempt - 1, 64)
        return min(doubled, max(_LONGEST_DELAY, self.retry_delay))

    def delays(self) -> set[float]:
        return {self.delay_after(n) for n in range(1, min(self.max_retries, 65) + 1)}


NO_RETRIES = RetryPolicy(max_retries=0, outage_limit=0)


def backoff(tries: int, longest: float = 10.0) -> float:
    """The wait before asking a server again that has failed `tries` times running."""
    return min(0.1 * 2.0 ** min(tries - 1, 16), longest)
