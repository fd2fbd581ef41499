"""The only way out of an isolated node: an HTTP proxy that leads anywhere but back to the driver."""

import asyncio
import base64
import ipaddress
import re
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Collection
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import psutil

from reef_azbatch.emulator.nodes.machines import Streams
from reef_azbatch.emulator.nodes.relay import WORKING, Relay, Tunnel
from reef_azbatch.emulator.rehearsal.indexes import DEFAULT_PORTS

# What clouds serve to their own machines, outside the link-local ranges.
_CLOUD_SERVICES = ("168.63.129.16", "100.100.100.200", "fd00:ec2::254")
_FOR_THE_PROXY = re.compile(r"(?i)(proxy-[\w-]+|connection|keep-alive):")
_CONNECT_SECONDS = 20
_LOOKUP_SECONDS = 10


def refusal(address: str, own_addresses: Collection[str], *, is_index: bool) -> str | None:
    """Why a node may not reach that IP address, or None if it may."""
    ip = ipaddress.ip_address(address.partition("%")[0])
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if ip.is_link_local or str(ip) in _CLOUD_SERVICES:
        return "A node cannot reach link-local or metadata addresses"
    if (ip.is_loopback or ip.is_unspecified or str(ip) in own_addresses) and not is_index:
        return "A node cannot reach the driver's machine"
    return None


class _Refused(Exception):
    """Its text is the status and the reason."""


class WebProxy(Relay):
    """`inside` connects within the nodes' network, or gives None for a host that is not in it."""

    def __init__(
        self,
        listener: socket.socket,
        inside: Callable[[str, int], Awaitable[Streams | None]],
        indexes: Collection[tuple[str, int]],
    ) -> None:
        super().__init__(WORKING, listener)
        self._inside = inside
        self._indexes = indexes
        self._lookups: dict[str, asyncio.Task[list[Any]]] = {}

    async def connect(self, tunnel: Tunnel, source: asyncio.StreamReader, back: asyncio.StreamWriter) -> None:
        request, *headers = (await source.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
        try:
            method, url, port = _read_request(request)
            far_end, upstream = await self._reach(url, port)
        except _Refused as refused:
            back.write(f"HTTP/1.1 {refused}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
            return
        if method == "CONNECT" and not upstream:
            back.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        else:
            if not upstream:
                request = re.sub(r" \w+://[^/? ]*/?", " /", request, count=1)
            upgrades = any(header.lower().startswith("upgrade:") for header in headers)
            headers = [header for header in headers if not _FOR_THE_PROXY.match(header)]
            if method != "CONNECT":  # The client's next request may be for another host.
                headers.append("Connection: Upgrade" if upgrades else "Connection: close")
            if upstream and upstream.username:
                secret = unquote(f"{upstream.username}:{upstream.password or ''}")
                headers.append(f"Proxy-Authorization: Basic {base64.b64encode(secret.encode()).decode()}")
            far_end[1].write("\r\n".join([request, *headers, "", ""]).encode("latin-1"))
        await self.join(tunnel, (source, back), far_end)

    async def _reach(self, url: SplitResult, port: int) -> tuple[Streams, SplitResult | None]:
        """A connection, and this machine's own proxy if that is where it leads."""
        host = url.hostname or ""
        try:
            # Not every client understands the range of addresses in no_proxy.
            if neighbour := await self._inside(host, port):
                return neighbour, None
            upstream = _upstream(url)
            addresses = await self._allowed_addresses(host, port)
            if upstream:
                proxy = upstream.hostname, upstream.port or DEFAULT_PORTS[upstream.scheme]
                return await asyncio.open_connection(*proxy, ssl=upstream.scheme == "https" or None), upstream
        except (OSError, ValueError):
            addresses = []
        for address in addresses:  # Those that were checked, and not the name again.
            try:
                return await asyncio.wait_for(asyncio.open_connection(address, port), _CONNECT_SECONDS), None
            except (OSError, asyncio.TimeoutError):
                continue
        raise _Refused(f"502 The rehearsal could not reach {host}:{port}")

    def _look_up(self, host: str) -> "asyncio.Task[list[Any]]":
        """An installer opens dozens of connections at once, and a resolver drops some of the questions."""
        if host not in self._lookups:
            loop = asyncio.get_running_loop()
            self._lookups[host] = loop.create_task(loop.getaddrinfo(host, None, type=socket.SOCK_STREAM))
            loop.call_later(_LOOKUP_SECONDS, self._lookups.pop, host)
        return self._lookups[host]

    async def _allowed_addresses(self, host: str, port: int) -> list[str]:
        try:
            found = await asyncio.shield(self._look_up(host))
        except socket.gaierror:
            return []  # An upstream proxy may still know the name.
        addresses = [str(each[4][0]) for each in found]
        own = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
        for address in addresses:
            if reason := refusal(address, own, is_index=(host, port) in self._indexes):
                raise _Refused(f"403 {reason}")
        return addresses


def _read_request(line: str) -> tuple[str, SplitResult, int]:
    try:
        method, target, _ = line.split(" ")
        url = urlsplit(f"https://{target}" if method == "CONNECT" else target)
        if url.hostname and (method == "CONNECT" or url.scheme == "http"):
            return method, url, url.port or DEFAULT_PORTS[url.scheme]
    except ValueError:
        pass
    raise _Refused("400 This is a proxy, which takes CONNECT or a whole http URL")


def _upstream(url: SplitResult) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    upstream = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if upstream.scheme not in DEFAULT_PORTS:
        raise _Refused(f"502 A rehearsal cannot use this machine's {upstream.scheme} proxy")
    return upstream
