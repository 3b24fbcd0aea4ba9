"""CloudEvents over HTTP, for Knative, Dapr and Cloud Run: `asgi = asgi_app(app)`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from ..app.application import App
from ..app.text import describe
from ..hosts.function import Host
from . import webhook
from .guard import Guard

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# Cloud Run keeps some paths that end in `z` for itself.
_HEALTH_PATHS = ("/health", "/healthz", "/livez", "/readyz")


def asgi_app(
    app: App, *, max_body_bytes: int = webhook.MAX_BODY_BYTES
) -> Callable[[Message, Receive, Send], Awaitable[None]]:
    """Takes events by POST on any path, and answers 200 or 500 with an empty body."""
    host, guard = Host(app), Guard()

    async def asgi(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await _lifespan(host, receive, send)
        elif scope["type"] == "http":
            given = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
            if scope["method"] == "OPTIONS":
                status, added = guard.handshake(given)
            else:
                status = await _status(host, guard, scope, given, receive, max_body_bytes)
                added = {}
            pairs = {"content-length": "0", **added}.items()
            headers = [(k.lower().encode(), v.encode("latin-1")) for k, v in pairs]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": b""})

    return asgi


async def _status(
    host: Host, guard: Guard, scope: Message, headers: dict[str, str], receive: Receive, limit: int
) -> int:
    if scope["method"] not in ("POST", "PUT") and "x-cloudscheduler" not in headers:
        if scope["path"] not in _HEALTH_PATHS:
            return 404
        return webhook.OK if await host.is_healthy() else 503
    if not guard.admits(headers):
        return webhook.FAILED
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return webhook.FAILED
        body += message.get("body", b"")
        if len(body) > limit:
            return webhook.too_large(limit)
        if not message.get("more_body"):
            return await webhook.answer(host, headers.items(), bytes(body), scope)


async def _lifespan(host: Host, receive: Receive, send: Send) -> None:
    for phase, step in (("startup", host.start), ("shutdown", host.close)):
        await receive()
        try:
            await step()
        except Exception as error:
            await send({"type": f"lifespan.{phase}.failed", "message": describe(error)})
            return
        await send({"type": f"lifespan.{phase}.complete"})
