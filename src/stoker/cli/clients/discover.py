"""Asks a running server what it serves."""

import ipaddress
import json
import logging
import os
from contextlib import suppress
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from stoker.cli.clients.base import ServerInfo
from stoker.errors import StokerError

log = logging.getLogger(__name__)

_NO_KEY = "none"  # without a key, a client asks the user to log in, or sends the key that it already has
_FIRST_TRY_SECONDS = 3.0


def base_url(typed: str) -> str:
    """Normalises the --url that the user typed. It drops /v1, which each client adds or expects in its own way."""
    url = typed.strip() if "://" in typed else f"http://{typed.strip()}"
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isascii() and not (parts.query or parts.fragment or "@" in parts.netloc)
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/").removesuffix("/v1")
    raise StokerError("--url must be the server's address and nothing more, such as http://127.0.0.1:1919.")


def local_host(url: str) -> str | None:
    """Returns the URL's host if that is this machine, and otherwise None."""
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return host if address.is_loopback or address.is_unspecified else None
    return host if host == "localhost" else None


def _bypass_proxies(host: str) -> None:
    """Exempts the host from proxies, here and in a client. A proxy would see the key and not reach the server."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        os.environ.update(dict.fromkeys(["no_proxy", "NO_PROXY"], f"{exempt},{host}" if exempt else host))


def discover(typed_url: str, api_key: str | None) -> ServerInfo:
    url = base_url(typed_url)
    if host := local_host(url):
        _bypass_proxies(host)
    key = (api_key or "").strip() or _NO_KEY
    if not (key.isascii() and key.isprintable()):
        raise StokerError("The API key has characters that cannot go in an HTTP header. Check --api-key.")
    try:
        card = json.loads(_fetch(Request(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"})))["data"][0]
        model, context = str(card["id"]), int(card["max_model_len"])
        return ServerInfo(url, key, model, context, can_see="image" in card.get("input_modalities", ()))
    except HTTPError as error:
        raise StokerError(_explain(error, url, has_key=key != _NO_KEY)) from error
    except OSError as error:
        raise StokerError(
            f"No server answers at {url} ({getattr(error, 'reason', error)}). "
            "Start one with `stoker serve MODEL`, or give its address with --url."
        ) from error
    except (HTTPException, ValueError, LookupError, TypeError) as error:
        raise StokerError(
            f"{url}/v1/models lists no model with a max_model_len, so that is not a Stoker server. Check --url."
        ) from error


def _fetch(request: Request) -> bytes:
    # A server binds its port before it loads the model, so a timeout means that it is loading. A server that cannot be
    # reached raises URLError instead.
    with suppress(TimeoutError), urlopen(request, timeout=_FIRST_TRY_SECONDS) as response:
        return bytes(response.read())
    log.info("Waiting for the server, which may still be loading its model.")
    with urlopen(request) as response:
        return bytes(response.read())


def _explain(error: HTTPError, url: str, has_key: bool) -> str:
    if error.code == 401:
        problem = "refused the API key" if has_key else "needs an API key"
        return f"The server at {url} {problem}. Give the one it was started with, in STOKER_API_KEY or --api-key."
    with error, suppress(OSError, HTTPException, ValueError, LookupError, TypeError):
        if error.code != 404:
            return f"The server at {url} answered: {json.load(error)['error']['message']}"
    return f"{url}/v1/models answered {error.code} {error.reason}. Check --url."
