from decimal import Decimal

from pydantic import BaseModel, Field

from eventsource_fn import as_event


class TenantEvent(BaseModel):
    tenant: str


@as_event("order.placed", key="order_id")
class OrderPlaced(TenantEvent):
    order_id: str
    total: Decimal = Field(gt=0)


@as_event("invoice.issued", key="order_id")
class InvoiceIssued(TenantEvent):
    order_id: str
    total: Decimal


@as_event("usage.metered")
class UsageMetered(TenantEvent):
    reading_id: str
    units: int
