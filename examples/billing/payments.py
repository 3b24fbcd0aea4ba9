"""Stands in for a payment API, which answers every third request with a 429."""

import itertools
from dataclasses import dataclass, field
from decimal import Decimal


@dataclass
class Response:
    status: int
    headers: dict[str, str] = field(default_factory=dict)


class Payments:
    def __init__(self) -> None:
        self.charges: dict[str, Decimal] = {}
        self._requests = itertools.count(1)

    async def charge(self, amount: Decimal, idempotency_key: str) -> Response:
        if next(self._requests) % 3 == 0:
            return Response(429, {"Retry-After": "2"})
        self.charges.setdefault(idempotency_key, amount)
        return Response(200)
