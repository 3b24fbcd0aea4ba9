"""A redis-py client for one of our URLs."""

from __future__ import annotations

from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError

from ...app.errors import ConfigurationError
from ..address import TLS_OPTIONS, Address
from ..port import CONNECT_TIMEOUT, SEND_TIMEOUT

_TLS_NAMES = {"cafile": "ssl_ca_certs", "certfile": "ssl_certfile", "keyfile": "ssl_keyfile"}


def make_client(address: Address) -> Any:
    """Replies come as Redis sends them, whatever shape this version of redis-py prefers."""
    address.allow_only(*TLS_OPTIONS, "db", "username", "password", "client_name")
    url = address.client_url()
    options: dict[str, Any] = {}
    if address.tls("rediss"):
        options = {_TLS_NAMES[k]: v for k, v in address.options.items() if k in _TLS_NAMES}
        options |= {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
    if address.path and not address.path.isdecimal():
        raise ConfigurationError(f"the path of {address} must be a database's number")
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            protocol=2,
            max_connections=64,
            socket_connect_timeout=CONNECT_TIMEOUT,
            socket_timeout=SEND_TIMEOUT,
            socket_keepalive=True,
            # Once, for a connection that died while it was idle. Longer outages are the caller's.
            retry=Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,)),
            **options,
        )
    except ValueError as error:
        raise ConfigurationError(f"cannot use {address}: {error}") from None
    client = Redis.from_pool(pool)
    for command in ("XREADGROUP", "XRANGE", "XREVRANGE", "XPENDING"):
        client.response_callbacks.pop(command, None)
    return client


def pairs(flat: list[bytes]) -> dict[bytes, bytes]:
    items = iter(flat)
    return dict(zip(items, items, strict=True))
