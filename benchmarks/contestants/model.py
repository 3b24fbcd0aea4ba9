"""The same events as pydantic models."""

from datetime import datetime
from decimal import Decimal

from pydantic import BaseModel


class Order(BaseModel):
    event_type: str = "Order"
    event_id: str
    occurred_at: datetime
    order_id: str
    quantity: int
    total: Decimal


class Billed(BaseModel):
    order_id: str
    total: Decimal


async def database():
    """A provider with an exit, as a transaction has."""
    yield {}
