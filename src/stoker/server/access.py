"""Decides who may call the server: checks the API key, and keeps other sites from calling it through a browser."""

import ipaddress
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request

from stoker.errors import StokerError
from stoker.server.errors import RequestError

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: frozenset[str] = frozenset()  # host names to answer to, besides this machine's own
    origins: frozenset[str] = frozenset()  # origins of other sites whose pages may call the server

    @classmethod
    def of(cls, api_key: str | None, hosts: Sequence[str], origins: Sequence[str]) -> "Access":
        """Builds the rules from the command line's flags, each of which may hold a comma-separated list."""
        names = frozenset(_hostname(host) for flag in hosts for host in flag.split(","))
        if "" in names:
            raise StokerError("--allowed-host needs a name, such as llm.example.org, or * for any.")
        return cls(api_key, names, frozenset(_origin(origin) for flag in origins for origin in flag.split(",")))

    async def check_key(self, request: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        if not any(secrets.compare_digest(key.strip().encode("latin-1"), self.api_key.encode()) for key in keys):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise RequestError(message, status=401, code="invalid_api_key")

    async def check_source(self, request: Request) -> None:
        """Checks the Host and Origin headers.

        A web page can point its own DNS name at this machine, so unknown names are refused. An IP address is always
        allowed, since no page can rebind one.
        """
        host, origin = request.headers.get("host", "localhost").lower(), request.headers.get("origin")
        if not self._is_allowed_host(_hostname(host)):
            message = f"This server does not answer to the name {host[:80]!r}. Start it with --allowed-host NAME."
            raise RequestError(message, status=403, code="host_not_allowed")
        is_own = origin is None or origin.lower().partition("://")[2] == host or _hostname(origin) in self.hosts
        if not (is_own or origin in self.origins or "*" in self.origins):
            message = f"Pages at {str(origin)[:80]!r} may not call this server. Start it with --cors-origin ORIGIN."
            raise RequestError(message, status=403, code="origin_not_allowed")

    def _is_allowed_host(self, name: str) -> bool:
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        own = "localhost", "host.docker.internal", socket.gethostname().lower()
        return name in own or name.endswith(".localhost") or name in self.hosts or "*" in self.hosts


def _hostname(address: str) -> str:
    """Returns the host name in a URL or in `host:port`, or an empty string if there is none."""
    address = address.strip()
    with suppress(ValueError):
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").rstrip(".")
    return ""


def _origin(text: str) -> str:
    """Normalizes an origin to the form in which a browser sends it."""
    scheme, _, rest = text.strip().lower().partition("://")
    if scheme == "*":
        return scheme
    if not rest:
        raise StokerError(f"--cors-origin needs a scheme too, as in http://localhost:3000, not {text!r}.")
    return f"{scheme}://{rest.partition('/')[0].removesuffix(_DEFAULT_PORTS.get(scheme, '/'))}"
