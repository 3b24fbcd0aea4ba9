import pytest

APP = """
import asyncio, logging, os, subprocess, time
from eventsource_fn import App, Context, Event, Tick

class Job(Event):
    say: str = ""
    error: str = ""
    seconds: float = 0

app = App("shop")

@app.handler
def work(event: Job):
    if event.say:
        print(event.say)
        subprocess.run(["echo", "from a child"])
    time.sleep(event.seconds)
    if event.error:
        logging.getLogger("shop").info("about to raise %s", event.error)
        raise ValueError(event.error)

@app.schedule("0 2 * * *", timezone="Europe/Berlin")
def nightly(tick: Tick):
    print("tick", tick.event_id)
    assert tick.scheduled_at.year != 2000
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    return tmp_path
