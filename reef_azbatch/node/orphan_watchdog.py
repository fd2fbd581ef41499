"""Decides when the shim gives up on a silent driver."""

import asyncio
import time
from urllib.parse import urlsplit

from reef_azbatch.node.config import Config
from reef_azbatch.node.connection import Connection
from reef_azbatch.protocol.contract import ShimExit

_TICK_SECONDS = 0.25
# A tick this late means that the shim itself was not running.
_FROZEN_SECONDS = 1.0
_SHORTEST_SECOND_CHANCE_SECONDS = 3.0
_PROBE_SECONDS = 2.0


class OrphanWatchdog:
    def __init__(self, config: Config, connection: Connection) -> None:
        self._config = config
        self._connection = connection
        self._seen_listening = False

    async def wait_for_timeout(self) -> tuple[ShimExit, str]:
        connection = self._connection
        not_before = 0.0
        while True:
            asleep = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            # Long enough to find the old stream dead and to dial a new one.
            second_chance = max(_SHORTEST_SECOND_CHANCE_SECONDS, 3 * connection.heartbeat_seconds)
            if now - asleep > _TICK_SECONDS + _FROZEN_SECONDS:
                not_before = now + second_chance
            if now < not_before:
                continue
            heard = connection.last_heard
            ending = await self._check_timeouts(now - heard)
            if ending is not None and connection.last_heard == heard:
                return ending

    async def _check_timeouts(self, silence: float) -> tuple[ShimExit, str] | None:
        config, connection = self._config, self._connection
        if not connection.welcomed:
            if silence < config.connect_timeout:
                return None
            if not await self._seems_paused():
                return ShimExit.DRIVER_UNREACHABLE, (
                    f"Could not reach the driver at {connection.address} "
                    f"within {config.connect_timeout:g} s: {connection.failure or 'no answer'}. "
                    "Check that the pool's nodes can connect to that address and port."
                )
        if silence < config.orphan_timeout:
            return None
        return ShimExit.ORPHANED, (
            f"Nothing has come from the driver at {connection.address} for {config.orphan_timeout:g} s "
            f"({connection.failure or 'no answer'}), so this container is ending. "
            "If the driver was only paused, raise the orphan timeout."
        )

    async def _seems_paused(self) -> bool:
        """The system accepts connections for a paused program, which then says nothing on them."""
        if self._connection.failure is not None:
            return False
        if not self._seen_listening:
            try:
                self._seen_listening = await asyncio.wait_for(self._is_listening(), _PROBE_SECONDS)
            except (OSError, ValueError, asyncio.TimeoutError):
                return False
        return self._seen_listening

    async def _is_listening(self) -> bool:
        driver, proxy = self._connection.address, self._config.proxy
        address = urlsplit(proxy or f"//{driver}")
        reader, writer = await asyncio.open_connection(address.hostname, address.port or 80)
        try:
            if not proxy:
                return True
            writer.write(f"CONNECT {driver} HTTP/1.1\r\nHost: {driver}\r\n\r\n".encode())
            return (await reader.readline()).split()[1:2] == [b"200"]
        finally:
            writer.close()
