"""The Batch task that holds a container. It carries nothing of the user's: that goes on the stream."""

import base64

from reef_azbatch.cloud.tasks import TaskSpec
from reef_azbatch.core.effects import AddTask
from reef_azbatch.core.sizes import PoolShape
from reef_azbatch.driver.link.routes import Route
from reef_azbatch.driver.link.server import Certificate
from reef_azbatch.driver.link.shims import Shims
from reef_azbatch.environment.bootstrap import Bootstrap, Role
from reef_azbatch.protocol.contract import ShimVariable
from reef_azbatch.settings import Timeouts


class ShimTask:
    def __init__(
        self,
        timeouts: Timeouts,
        certificate: Certificate,
        bootstrap: Bootstrap,
        route: Route,
        shims: Shims,
        shape: PoolShape,
    ) -> None:
        self._bootstrap = bootstrap
        self.route = route
        self._shims = shims
        self._environment = {
            ShimVariable.CERTIFICATE: base64.b64encode(certificate.pem).decode(),
            ShimVariable.CONNECT_TIMEOUT: str(timeouts.connect_timeout),
            ShimVariable.ORPHAN_TIMEOUT: str(timeouts.orphan_timeout),
            ShimVariable.NODE_GPUS: str(shape.node.gpus),
        }

    def build(self, task: AddTask) -> TaskSpec:
        # A task's links cannot be renewed, so they last for as long as it may stay queued.
        valid_for = task.longest_wait + self._shims.blobs.link_lifetime
        size = task.share.size
        own = {
            ShimVariable.DRIVER: self.route.address,
            ShimVariable.TOKEN: self._shims.expect(task.task_id, task.share).token,
            ShimVariable.CONTAINER_ID: task.container_id,
            ShimVariable.CORES: str(size.cores),
            ShimVariable.MEMORY: str(size.memory),
            ShimVariable.GPUS: str(size.gpus),
        }
        environment = self._environment | self.route.shim_environment(valid_for) | own
        command = self._bootstrap.command(Role.SHIM, valid_for=valid_for).with_environment(environment)
        return TaskSpec(task.task_id, command, task.share.slots)
