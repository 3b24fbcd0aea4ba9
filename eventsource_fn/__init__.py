"""Write a stateless, typed event handler once; run it on a broker, in a function or locally."""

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
from .application import App
from .client.dead_letters import DeadLetters
from .client.memory import InMemoryEventBus
from .client.publisher import BlockingPublisher, Publisher
from .engine.values import DeadLetter, FailureDetail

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
    "InMemoryEventBus",
    "NoHandlerError",
    "PermanentError",
    "Publisher",
    "RawEvent",
    "RetryLater",
    "ServiceError",
    "Tick",
    "as_event",
]
