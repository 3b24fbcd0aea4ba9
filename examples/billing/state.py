from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated

from sqlalchemy import Connection, Engine

from eventsource_fn import Context, Depends

from .database import connect
from .payments import Payments

tenant: ContextVar[str | None] = ContextVar("tenant")


@dataclass
class State:
    engine: Engine
    payments: Payments


@asynccontextmanager
async def lifespan() -> AsyncIterator[State]:
    state = State(connect(), Payments())
    try:
        yield state
    finally:
        state.engine.dispose()


def transaction(ctx: Context[State]) -> Iterator[Connection]:
    with ctx.state.engine.begin() as db:
        yield db


Db = Annotated[Connection, Depends(transaction)]
