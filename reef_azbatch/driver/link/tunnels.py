"""The user's port forwards on the link to a gateway. They outlive any one connection of that link."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

import asyncssh

from reef_azbatch.driver.link.network import Address, Exposed, Reached
from reef_azbatch.driver.loop.job_loop import JobLoop, wait_until
from reef_azbatch.driver.loop.monitor import Monitor, Nothing
from reef_azbatch.errors import JobEnded, ReefError
from reef_azbatch.settings import Timeouts

log = logging.getLogger(__name__)

DIAL_SECONDS = 10.0
LINK_ERRORS = (
    OSError,
    asyncio.TimeoutError,
    asyncssh.Error,
    asyncssh.ChannelListenError,
    asyncssh.ChannelOpenError,
)
_CHUNK = 256 * 1024


async def listen_on_gateway(
    connection: asyncssh.SSHClientConnection, host: str, earlier_port: int, target: Address
) -> asyncssh.SSHListener:
    """On the same port as before, where possible, so that nobody need look it up again."""
    if earlier_port:
        with contextlib.suppress(asyncssh.ChannelListenError):
            forward = connection.forward_remote_port(host, earlier_port, *target)
            return await asyncio.wait_for(forward, DIAL_SECONDS)
    return await asyncio.wait_for(connection.forward_remote_port(host, 0, *target), DIAL_SECONDS)


@dataclass(eq=False)
class _Inward:
    target: Address
    address: Address | None = None
    listener: asyncssh.SSHListener | None = None
    connection: asyncssh.SSHClientConnection | None = None


class Tunnels:
    """`expose` and `reach` are for any thread, and the rest for the driver's loop."""

    def __init__(self, loop: JobLoop, timeouts: Timeouts) -> None:
        self._timeout = timeouts.connect_timeout
        self._spawn = loop.spawn
        self._loop = asyncio.get_running_loop()
        self._monitor = Monitor()
        self._inward: set[_Inward] = set()
        self._outward: dict[socket.socket, asyncio.Server | None] = {}
        self._closed = False
        self._link: tuple[asyncssh.SSHClientConnection, str] | None = None
        self._linked = asyncio.Event()
        self._opening = asyncio.Lock()

    def expose(self, target: Address) -> Exposed:
        inward = _Inward(target)
        with self._monitor.lock:
            self._check_open()
            self._inward.add(inward)
            self._soon(self._catch_up)
        return Exposed(partial(self._locate, inward), partial(self._withdraw, inward))

    def reach(self, target: Address) -> Reached:
        with self._monitor.lock:
            self._check_open()
            # Bound here, so that the caller has its port without waiting for the loop.
            listening = socket.create_server(("127.0.0.1", 0))
            self._outward[listening] = None
            address = listening.getsockname()
            self._soon(partial(self._serve, listening, target))
        return Reached(address, partial(self._soon, partial(self._shut, listening)))

    async def attach(self, connection: asyncssh.SSHClientConnection, host: str) -> None:
        """Open every exposed port on a new connection to the gateway, whose node has the address `host`."""
        self._link = connection, host
        await self._open_inward()
        self._linked.set()

    def detach(self) -> None:
        self._link = None
        self._linked.clear()

    def close(self) -> None:
        with self._monitor.lock:
            self._closed = True
            self._inward.clear()
            self._monitor.notify()
        for listening, server in self._outward.items():
            (server or listening).close()
        self._outward.clear()

    def _check_open(self) -> None:
        if self._closed:
            raise JobEnded("The job has ended, and its gateway with it. Make a new ResourceManager.")

    def _soon(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and everything with it.
            self._loop.call_soon_threadsafe(lambda: self._closed or self._spawn(work()))

    def _locate(self, inward: _Inward) -> Address:
        def settled() -> bool | Nothing:
            return True if inward.address or inward not in self._inward else Nothing.YET

        self._monitor.wait(settled, self._timeout)
        if inward.address:
            return inward.address
        self._check_open()
        why = "the gateway has not opened it" if inward in self._inward else "it was closed"
        raise ReefError(
            f"Port {inward.target[1]} has no address for containers: {why}. Read the address while the port "
            "is exposed, once a container has been allocated."
        )

    def _withdraw(self, inward: _Inward) -> None:
        async def stop_listening() -> None:
            async with self._opening:
                if inward.listener:
                    inward.listener.close()

        with self._monitor.lock:
            self._inward.discard(inward)
            self._monitor.notify()
        self._soon(stop_listening)

    async def _catch_up(self) -> None:
        link = self._link
        try:
            await self._open_inward()
        except LINK_ERRORS as error:
            log.warning("The gateway did not open a port (%r); reconnecting to try again.", error)
            if link:
                link[0].abort()

    async def _open_inward(self) -> None:
        async with self._opening:
            if self._link is None:
                return
            connection, host = self._link
            with self._monitor.lock:
                missing = [inward for inward in self._inward if inward.connection is not connection]
            for inward in missing:
                earlier_port = inward.address[1] if inward.address else 0
                inward.listener = await listen_on_gateway(connection, host, earlier_port, inward.target)
                with self._monitor.lock:
                    inward.connection, inward.address = connection, (host, inward.listener.get_port())
                    self._monitor.notify()

    async def _serve(self, listening: socket.socket, target: Address) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._spawn(self._carry(reader, writer, target))

        server = await asyncio.start_server(accept, sock=listening, limit=_CHUNK)
        if listening in self._outward:
            self._outward[listening] = server
        else:
            server.close()

    async def _shut(self, listening: socket.socket) -> None:
        if server := self._outward.pop(listening, None):  # Otherwise `_serve` is under way, and sees to it.
            server.close()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, to: Address) -> None:
        with contextlib.closing(writer), contextlib.suppress(*LINK_ERRORS):
            if await wait_until(self._linked, self._timeout) and self._link:
                far_reader, far_writer = await self._link[0].open_connection(*to)
                with contextlib.closing(far_writer):
                    sending = self._spawn(_copy(reader, far_writer))
                    try:
                        await _copy(far_reader, writer)
                        await sending
                    finally:
                        sending.cancel()


async def _copy(
    reader: asyncio.StreamReader | asyncssh.SSHReader[bytes],
    writer: asyncio.StreamWriter | asyncssh.SSHWriter[bytes],
) -> None:
    try:
        while data := await reader.read(_CHUNK):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except (*LINK_ERRORS, RuntimeError):
        writer.close()
