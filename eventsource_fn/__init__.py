"""Write a stateless, typed event handler once; run it on a broker, in a function or locally."""

from .application import App, InMemoryEventBus
from .brokers.letters import DeadLetter
from .core.context import Context
from .core.errors import (
    BrokerError,
    ConfigurationError,
    DeserializationError,
    HandlerDispatchError,
    NoHandlerError,
    PermanentError,
)
from .core.events import DomainEvent, Event, RawEvent, Tick
from .core.values import FailureDetail
from .dead_letters import DeadLetters
from .publisher import BlockingPublisher, Publisher

__all__ = [
    "App",
    "BlockingPublisher",
    "BrokerError",
    "ConfigurationError",
    "Context",
    "DeadLetter",
    "DeadLetters",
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
    "Tick",
]
