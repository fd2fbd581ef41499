"""Plain HTTP requests. `urllib` is loaded on first use, since many containers never need it."""

import functools
import ipaddress
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from http.client import HTTPResponse
    from urllib.request import OpenerDirector


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def open_url(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes | bytearray | None = None,
    *,
    timeout: float,
    direct: bool = False,
) -> "HTTPResponse":
    """Return the reply, whatever its status. Redirects are not followed, and loopback is never proxied."""
    from urllib.request import Request

    scheme = urlsplit(url).scheme
    if scheme not in ("http", "https"):
        raise ValueError("The address is not an HTTP one.")
    opener = _opener(secure=scheme == "https", direct=direct or is_loopback(url))
    return cast(
        "HTTPResponse", opener.open(Request(url, body, dict(headers), method=method), timeout=timeout)
    )


@functools.cache
def _opener(*, secure: bool, direct: bool) -> "OpenerDirector":
    import ssl
    from urllib import request

    opener = request.OpenerDirector()
    opener.add_handler(request.HTTPHandler())
    if secure:
        # One context for all requests: loading the trusted roots takes tens of milliseconds.
        opener.add_handler(request.HTTPSHandler(context=ssl.create_default_context()))
    if not direct:
        opener.add_handler(request.ProxyHandler())
    return opener
