"""Write a stateless, typed event handler once; run it on a broker, in a function or locally."""

from .core.app import App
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
from .core.memory import InMemoryEventBus
from .dead_letters import DeadLetters
from .publisher import Publisher

__all__ = [
    "App",
    "BrokerError",
    "ConfigurationError",
    "Context",
    "DeadLetters",
    "DeserializationError",
    "DomainEvent",
    "Event",
    "HandlerDispatchError",
    "InMemoryEventBus",
    "NoHandlerError",
    "PermanentError",
    "Publisher",
    "RawEvent",
    "Tick",
]
