"""A bus with no broker."""

from ..app.application import App
from ..app.models import carried


class InMemoryEventBus:
    """Runs an app's handlers in this process. Failures are logged, never raised or retried."""

    def __init__(self, app: App) -> None:
        self._app = app

    async def publish(self, *events: object) -> None:
        """Returns when these events, and those that their handlers emit, have been handled."""
        await self._app._in_process.publish([carried(event) for event in events])
