"""TLS and SASL settings for aiokafka, from a URL."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any

from aiokafka.abc import AbstractTokenProvider

from ...app.errors import ConfigurationError
from ...app.text import describe
from ...concurrency.threads import in_thread
from ..address import Address

_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")


def security_of(address: Address) -> dict[str, Any]:
    tls, options = address.tls("kafkas"), address.options
    protocol = "SSL" if tls else "PLAINTEXT"
    if not (address.user or "mechanism" in options or "token_provider" in options):
        return {"security_protocol": protocol, "ssl_context": tls}
    mechanism = options.get("mechanism", "PLAIN").upper()
    if mechanism not in _MECHANISMS:
        raise ConfigurationError(
            f"the mechanism of {address} must be one of {', '.join(_MECHANISMS)}"
        )
    if (mechanism == "OAUTHBEARER") != ("token_provider" in options):
        raise ConfigurationError(
            f"in {address}, mechanism=OAUTHBEARER and token_provider=module:function go together"
        )
    sasl = {
        "security_protocol": f"SASL_{protocol}",
        "ssl_context": tls,
        "sasl_mechanism": mechanism,
    }
    if mechanism == "OAUTHBEARER":
        return sasl | {"sasl_oauth_token_provider": _TokenProvider(options["token_provider"])}
    if not address.user:
        raise ConfigurationError(f"{address} needs user:password@ for {mechanism}")
    return sasl | {"sasl_plain_username": address.user, "sasl_plain_password": address.password}


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Calls the user's function for each new connection."""

    def __init__(self, reference: str) -> None:
        try:
            self._function = pkgutil.resolve_name(reference)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigurationError(f"cannot find the token_provider: {describe(error)}") from None

    async def token(self) -> str:
        token = await in_thread(self._function)
        token = await token if inspect.isawaitable(token) else token
        # AWS's signer for MSK returns the token with its expiry.
        token = token[0] if isinstance(token, tuple) else token
        if not isinstance(token, str):
            raise TypeError(f"the token_provider returned {type(token).__name__}, not text")
        return token
