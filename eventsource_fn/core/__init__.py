"""Events, handlers and the engine. Nothing in here does I/O or imports a client."""
