"""The same event, for the peers that decode with pydantic."""

from datetime import datetime
from decimal import Decimal

from pydantic import BaseModel


class Order(BaseModel):
    event_type: str
    event_id: str
    occurred_at: datetime
    order_id: str
    quantity: int
    total: Decimal
