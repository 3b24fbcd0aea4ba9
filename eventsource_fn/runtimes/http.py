"""CloudEvents over HTTP, for Knative, Dapr and Cloud Run: `asgi = asgi_app(app)`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from ..app.text import describe
from ..application import App
from . import webhook
from .host import Host

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# Cloud Run keeps some paths that end in `z` for itself.
_HEALTH_PATHS = ("/health", "/healthz", "/livez", "/readyz")


def asgi_app(
    app: App, *, max_body_bytes: int = webhook.MAX_BODY_BYTES
) -> Callable[[Message, Receive, Send], Awaitable[None]]:
    """Takes events by POST on any path, and answers 200 or 500 with an empty body."""
    host = Host(app)

    async def asgi(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await _lifespan(host, receive, send)
        elif scope["type"] == "http":
            status = await _status(host, scope, receive, max_body_bytes)
            headers = [(b"content-length", b"0")]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": b""})

    return asgi


async def _status(host: Host, scope: Message, receive: Receive, limit: int) -> int:
    headers = [
        (name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]
    ]
    if scope["method"] not in ("POST", "PUT") and "x-cloudscheduler" not in dict(headers):
        if scope["path"] not in _HEALTH_PATHS:
            return 404
        return webhook.OK if await host.is_healthy() else 503
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return webhook.FAILED
        body += message.get("body", b"")
        if len(body) > limit:
            return webhook.too_large(limit)
        if not message.get("more_body"):
            return await webhook.answer(host, headers, bytes(body), scope)


async def _lifespan(host: Host, receive: Receive, send: Send) -> None:
    for phase, step in (("startup", host.start), ("shutdown", host.close)):
        await receive()
        try:
            await step()
        except Exception as error:
            await send({"type": f"lifespan.{phase}.failed", "message": describe(error)})
            return
        await send({"type": f"lifespan.{phase}.complete"})
