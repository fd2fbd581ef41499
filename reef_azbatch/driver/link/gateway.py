"""The route for a driver that nodes cannot dial: an SSH link to a gateway, which forwards their connections.

The gateway sees only the TLS bytes of shims. It admits one key, which never leaves this process.
"""

import asyncio
import base64
import contextlib
import logging
import math

import asyncssh

from reef_azbatch.cloud.jobs import Jobs
from reef_azbatch.cloud.placement import Head, Placement
from reef_azbatch.cloud.pools import Pools
from reef_azbatch.cloud.quiet import quieten_this_thread
from reef_azbatch.cloud.task_options import TaskCommand
from reef_azbatch.cloud.tasks import Tasks
from reef_azbatch.core.inputs import CallFailing, CallRecovered, RouteChanged
from reef_azbatch.core.notices import WaitReason
from reef_azbatch.core.views import TaskState
from reef_azbatch.driver.link.routes import Route
from reef_azbatch.driver.link.shims import Shims
from reef_azbatch.driver.link.tunnels import DIAL_SECONDS, LINK_ERRORS, Tunnels, listen_on_gateway
from reef_azbatch.driver.loop.clock import AwakeClock
from reef_azbatch.driver.loop.job_loop import JobLoop
from reef_azbatch.environment.bootstrap import Bootstrap, Role
from reef_azbatch.errors import ServiceError
from reef_azbatch.protocol.contract import GATEWAY_PATIENCE, GATEWAY_USER, GatewayVariable, ShimVariable
from reef_azbatch.settings import Timeouts
from reef_azbatch.storage.layout import job_blob, locator_blob

log = logging.getLogger(__name__)

TASK_ID = Head.GATEWAY.value
ACTIVITY = "reaching the gateway"


class _NotYet(Exception):
    pass


class GatewayRoute(Route):
    tunnels: Tunnels

    def __init__(
        self,
        loop: JobLoop,
        clock: AwakeClock,
        timeouts: Timeouts,
        placement: Placement,
        bootstrap: Bootstrap,
        jobs: Jobs,
        tasks: Tasks,
        shims: Shims,
    ) -> None:
        super().__init__(loop)
        self.tunnels = Tunnels(loop, timeouts)
        self._clock = clock
        self._timeouts = timeouts
        self._ports = placement.gateway_ports
        self._bootstrap = bootstrap
        self._jobs = jobs
        self._tasks = tasks
        self._pools = Pools(jobs.batch)
        self._blobs = shims.blobs
        self._locator = shims.locator = locator_blob(jobs.id)
        self._report = job_blob(jobs.id, "gateway-failure.txt")
        self._host_key = asyncssh.generate_private_key("ssh-ed25519")
        self._driver_key = asyncssh.generate_private_key("ssh-ed25519")
        self._connection: asyncssh.SSHClientConnection | None = None
        self._shim_port = 0

    def head_command(self) -> TaskCommand:
        # Batch may run it again at any time in the job's life.
        command = self._bootstrap.command(Role.GATEWAY, valid_for=math.inf, report_to=self._report)
        return command.with_environment(
            {
                GatewayVariable.HOST_KEY: base64.b64encode(self._host_key.export_private_key()).decode(),
                GatewayVariable.DRIVER_KEY: self._driver_key.export_public_key().decode().strip(),
                GatewayVariable.PORTS: ",".join(map(str, self._ports)),
                GatewayVariable.PATIENCE: str(self._timeouts.orphan_timeout * GATEWAY_PATIENCE),
            }
        )

    def shim_environment(self, valid_for: float) -> dict[str, str]:
        return {ShimVariable.LOCATOR: self._blobs.link(self._locator, write=False, lifetime=valid_for)}

    async def keep(self, server_address: str) -> None:
        log.warning(
            "Nodes cannot dial this machine, so the job runs a gateway. It takes one slot of a dedicated "
            "(full-price) node until the job ends."
        )
        quieten_this_thread()  # The job's own.
        pause = shortest = 0.05
        failing_since: float | None = None
        while True:
            try:
                connection = await self._connect(server_address)
            except _NotYet:
                failing_since = None
            except (*LINK_ERRORS, ServiceError) as error:
                failing_since = self._clock.now() if failing_since is None else failing_since
                if self._clock.now() - failing_since >= self._timeouts.connect_timeout / 3:
                    self._loop.tell(CallFailing(ACTIVITY, WaitReason.GATEWAY_UNREACHABLE, str(error)))
            else:
                self._loop.tell(CallRecovered(ACTIVITY))
                await connection.wait_closed()
                self.tunnels.detach()
                self._loop.tell(RouteChanged(None))
                log.warning("The link to the job's gateway is down. Work goes on; reconnecting.")
                pause, failing_since = shortest, None
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._timeouts.poll_interval)

    async def head_error(self) -> str:
        with contextlib.suppress(ServiceError, asyncio.TimeoutError):
            if report := await asyncio.wait_for(self._blobs.read(self._report), DIAL_SECONDS):
                await self._blobs.discard(self._report, retry_timeout=0)
                return report.decode(errors="replace").strip()
        return ""

    async def close(self) -> None:
        self.tunnels.close()
        if self._connection:
            self._connection.abort()
            await self._blobs.discard(self._locator, retry_timeout=0)

    async def _connect(self, server_address: str) -> asyncssh.SSHClientConnection:
        """Ask Batch where the gateway is now, dial it, and have it listen for shims."""
        task, pool_id = await self._tasks.read(TASK_ID), await self._jobs.pool_id()
        if task.state is not TaskState.RUNNING or task.node_id is None or pool_id is None:
            raise _NotYet
        node = await self._pools.node(pool_id, task.node_id)
        self._connection = connection = await self._dial(
            await self._pools.gateway_endpoints(pool_id, node.id)
        )
        host, _, port = server_address.rpartition(":")
        try:
            target = host.strip("[]"), int(port)
            listener = await listen_on_gateway(connection, node.address, self._shim_port, target)
            self._shim_port = listener.get_port()
            # Before any container is allocated, so that each finds the user's ports open.
            await self.tunnels.attach(connection, node.address)
            address = f"{node.address}:{self._shim_port}"
            if address != self.address:
                await self._blobs.write(self._locator, address.encode())
        except BaseException:
            self.tunnels.detach()
            connection.abort()
            raise
        self._open(address, node.id)
        return connection

    async def _dial(self, endpoints: list[tuple[str, int]]) -> asyncssh.SSHClientConnection:
        timeouts = self._timeouts
        reason = "Batch lists no public endpoint for its node"
        # On a shared node, another job's gateway may hold one endpoint; its key tells them apart.
        for host, port in endpoints:
            try:
                return await asyncssh.connect(
                    host,
                    port,
                    username=GATEWAY_USER,
                    client_keys=[self._driver_key],
                    known_hosts=([self._host_key.convert_to_public()], [], []),
                    # Nothing of the user's own SSH set-up has a say.
                    config=None,
                    agent_path=None,
                    x509_trusted_certs=None,
                    gss_host=None,
                    preferred_auth="publickey",
                    connect_timeout=min(DIAL_SECONDS, timeouts.shim_timeout),
                    # A dead link must show before any shim seems silent.
                    keepalive_interval=(timeouts.shim_timeout - timeouts.heartbeat_interval) / 6,
                    keepalive_count_max=2,
                )
            except (OSError, asyncio.TimeoutError, asyncssh.Error) as error:
                reason = f"{host}:{port}: {str(error) or 'no answer'}"
        raise ConnectionError(
            f"The gateway's task is running, but the driver cannot reach it ({reason}). Unless it is still "
            "starting, check that this network lets connections out to that port."
        )
