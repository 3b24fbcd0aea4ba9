"""Write a stateless, typed event handler once; run it on a broker, in a function or locally."""

import importlib
from typing import TYPE_CHECKING

from .app.loading import collector_paused

with collector_paused():
    from .app.application import App
    from .app.context import Context
    from .app.errors import (
        BrokerError,
        ConfigurationError,
        DeserializationError,
        HandlerDispatchError,
        NoHandlerError,
        PermanentError,
        RetryLater,
        ServiceError,
    )
    from .app.events import Base64Bytes, DomainEvent, Event, RawEvent, Tick
    from .app.models import as_event
    from .app.signatures import Depends
    from .brokers.publisher import BlockingPublisher, Publisher
    from .delivery.letters import DeadLetter, FailureDetail
    from .hosts.memory_bus import InMemoryEventBus

if TYPE_CHECKING:
    from .hosts.worker.embedded import Worker
    from .hosts.worker.health import Health
    from .ops.dead_letters import DeadLetters
else:
    _MODULES = {
        "DeadLetters": ".ops.dead_letters",
        "Health": ".hosts.worker.health",
        "Worker": ".hosts.worker.embedded",
    }

    def __getattr__(name: str) -> object:
        """A function's cold start does not pay for what only a worker or an operator needs."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name], __name__), name)


__all__ = [
    "App",
    "Base64Bytes",
    "BlockingPublisher",
    "BrokerError",
    "ConfigurationError",
    "Context",
    "DeadLetter",
    "DeadLetters",
    "Depends",
    "DeserializationError",
    "DomainEvent",
    "Event",
    "FailureDetail",
    "HandlerDispatchError",
    "Health",
    "InMemoryEventBus",
    "NoHandlerError",
    "PermanentError",
    "Publisher",
    "RawEvent",
    "RetryLater",
    "ServiceError",
    "Tick",
    "Worker",
    "as_event",
]
