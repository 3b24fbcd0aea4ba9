"""Google Cloud Run functions: `main = http_function(app)`, under functions-framework."""

from __future__ import annotations

import asyncio
import atexit
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..app.application import App
from ..app.errors import ConfigurationError
from ..concurrency.threads import background_loop
from ..hosts.function import Host
from . import webhook
from .guard import Guard


def http_function(
    app: App, *, max_body_bytes: int = webhook.MAX_BODY_BYTES
) -> Callable[[Any], tuple[Any, ...]]:
    """Serves Pub/Sub push, Eventarc and Cloud Scheduler; answers 200 or 500 with an empty body."""
    host, guard = Host(app), Guard()
    atexit.register(_close, host)

    def main(request: Any, *_: object) -> tuple[Any, ...]:
        if not hasattr(request, "stream"):
            # The other signatures ignore what a function returns, so a 500 would be a success.
            raise ConfigurationError("deploy this function with --trigger-http, the http signature")
        headers = {name.lower(): value for name, value in request.headers.items()}
        if request.method == "OPTIONS":
            return "", *guard.handshake(headers)
        if not guard.admits(headers):
            return "", webhook.FAILED
        body = bytearray()
        while chunk := request.stream.read(2**16):
            body += chunk
            if len(body) > max_body_bytes:
                return "", webhook.too_large(max_body_bytes)
        answer = webhook.answer(host, headers.items(), bytes(body), request)
        return "", asyncio.run_coroutine_threadsafe(answer, background_loop()).result()

    return main


def _close(host: Host) -> None:
    if host.has_started:
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(host.close(), background_loop()).result(timeout=5)
