"""The job manager task of a driver that nodes cannot dial: an SSH server that only forwards ports.

It admits this job's driver and nobody else. When it exits, Batch ends the job.
"""

import asyncio
import base64
import errno
import os
import sys
import time

import asyncssh

from reef_azbatch.protocol.contract import GatewayVariable, ShimExit

# Emulated nodes share one machine, so each listens on its own loopback address.
_EMULATED_ADDRESS = "REEF_EMULATOR_NODE_ADDRESS"


class _Drivers:
    """The one connection that counts, and how long there has been none."""

    def __init__(self) -> None:
        self.current: asyncssh.SSHServerConnection | None = None
        self.left_at = time.monotonic()

    def arrive(self, connection: asyncssh.SSHServerConnection) -> None:
        earlier, self.current = self.current, connection
        if earlier:
            earlier.abort()  # It may be long dead without our knowing, and still hold the shims' port.

    def leave(self, connection: asyncssh.SSHServerConnection) -> None:
        if self.current is connection:
            self.current, self.left_at = None, time.monotonic()

    def away_for(self) -> float:
        return 0.0 if self.current else time.monotonic() - self.left_at


class _Server(asyncssh.SSHServer):
    """Shells, commands and file transfer stay refused, as asyncssh leaves them."""

    def __init__(self, drivers: _Drivers) -> None:
        self._drivers = drivers

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def auth_completed(self) -> None:
        self._drivers.arrive(self._connection)

    def connection_lost(self, exc: Exception | None) -> None:
        self._drivers.leave(self._connection)

    def server_requested(self, listen_host: str, listen_port: int) -> bool:
        return self._drivers.current is self._connection

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> bool:
        return self._drivers.current is self._connection


async def _serve() -> tuple[ShimExit, str]:
    timeout = float(os.environ[GatewayVariable.PATIENCE])
    ports = os.environ[GatewayVariable.PORTS]
    drivers = _Drivers()
    for port in ports.split(","):
        try:
            await asyncssh.listen(
                os.environ.get(_EMULATED_ADDRESS, "0.0.0.0"),
                int(port),
                server_factory=lambda: _Server(drivers),
                server_host_keys=[
                    asyncssh.import_private_key(base64.b64decode(os.environ[GatewayVariable.HOST_KEY]))
                ],
                authorized_client_keys=asyncssh.import_authorized_keys(
                    os.environ[GatewayVariable.DRIVER_KEY]
                ),
                config=None,
                gss_host=None,
                x509_trusted_certs=None,
                reuse_address=True,
                login_timeout=30,
                keepalive_interval=min(15.0, timeout / 4),
                keepalive_count_max=3,
            )
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    else:
        return ShimExit.MISCONFIGURED, (
            f"The gateway's port ({ports}) is taken on this node, most likely by another job's gateway. "
            "Wait for that job, use another pool, or give the pool more inbound endpoints."
        )
    while (left := timeout - drivers.away_for()) > 0:
        await asyncio.sleep(left)
    return ShimExit.ORPHANED, (
        f"No driver was connected to the gateway for {timeout:g} s, so it ended the job. If the driver was "
        "running, check that its network lets connections out to the pool's inbound endpoint."
    )


if __name__ == "__main__":
    code, reason = asyncio.run(_serve())
    print(reason, file=sys.stderr)
    sys.exit(code)
