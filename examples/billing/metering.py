from eventsource_fn import App

from .database import insert_new, usage
from .events import UsageMetered
from .state import Db

app = App("metering")


@app.handler(batch=500)
def record_usage(readings: list[UsageMetered], db: Db) -> None:
    insert_new(db, usage, (each.model_dump() for each in readings))
