"""Reads the pool while containers are waiting, to learn why, and while it has nodes to give back."""

import asyncio
import math
from dataclasses import replace

from reef_azbatch.cloud.calls import PassingError
from reef_azbatch.cloud.jobs import Jobs
from reef_azbatch.cloud.placement import Placement
from reef_azbatch.cloud.pools import Pools
from reef_azbatch.cloud.replies import pool_remedy
from reef_azbatch.core.inputs import PoolGone, PoolPolled
from reef_azbatch.core.machine import Machine
from reef_azbatch.core.views import NodeState, NodeView, PoolView
from reef_azbatch.driver.background import wait_until
from reef_azbatch.driver.inbox import Inbox
from reef_azbatch.driver.job_keeper import JobKeeper
from reef_azbatch.driver.journal import Journal
from reef_azbatch.driver.nodes import NodeDirectory
from reef_azbatch.driver.obstacles import Obstacle
from reef_azbatch.driver.pool_scaler import PoolScaler
from reef_azbatch.errors import AllocationError, ServiceError
from reef_azbatch.settings import Settings

SHORTEST_PAUSE_SECONDS = 0.005
# Batch makes a job's own pool some time after the job.
POLLS_TO_APPEAR = 60


class PoolWatcher:
    def __init__(
        self,
        pools: Pools,
        jobs: Jobs,
        nodes: NodeDirectory,
        placement: Placement,
        scaler: PoolScaler,
        job: JobKeeper,
        settings: Settings,
        machine: Machine,
        inbox: Inbox,
        journal: Journal,
    ) -> None:
        self._pools = pools
        self._jobs = jobs
        self._nodes = nodes
        self._placement = placement
        self._scaler = scaler
        self._job = job
        self._settings = settings
        self._state = machine.state
        self._inbox = inbox
        self._journal = journal
        self._obstacle = Obstacle(inbox, "watching the pool")
        self._wake = asyncio.Event()
        self._appear_by = math.inf
        self._resize_errors: tuple[str, ...] = ()

    def containers_requested(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        await self._job.created.wait()
        interval = self._settings.poll_interval
        self._appear_by = self._state.now + POLLS_TO_APPEAR * interval if self._placement.owned else -math.inf
        pause = interval
        while True:
            if await wait_until(self._wake, pause):
                pause = SHORTEST_PAUSE_SECONDS
                # Most waits on a pool with room end before there is anything to explain. And on Azure a
                # resize shuts out the next for minutes, so requests that come together must share one.
                if not (self._placement.owned and self._settings.on_loopback):
                    await asyncio.sleep(min(1.0, interval))
            self._wake.clear()
            pause = min(2 * pause, interval)
            if not self._state.pending and not self._scaler.has_spare_nodes:
                continue
            try:
                if await self._look():
                    pause = max(pause, min(1.0, interval))
            except ServiceError as error:
                self._obstacle(error)
                await asyncio.sleep(error.retry_after if isinstance(error, PassingError) else 0)
            else:
                self._obstacle.clear()

    async def _look(self) -> bool:
        """Returns whether the pool has been asked for all the nodes that are needed."""
        pool_id = await self._nodes.pool_id()
        facts = (
            await self._pools.read(pool_id, patience=math.inf, on_trouble=self._obstacle) if pool_id else None
        )
        if pool_id is None or facts is None:
            if self._state.now >= self._appear_by:
                self._give_up(
                    f"No container can come, because {self._placement.shape.name} has been deleted."
                )
            return False
        self._appear_by = -math.inf
        pool = replace(facts.view, nodes=tuple(await self._pools.nodes(pool_id)))
        self._journal.note_nodes(pool.nodes)
        # Batch clears the errors during each retry, though nothing has been mended.
        self._resize_errors = pool.resize_errors or (self._resize_errors if pool.resizing else ())
        try:
            pool = await self._scaler.adjust(pool_id, pool)
        except ServiceError as error:
            if error.status != 400:
                raise
            self._give_up(f"{error} {pool_remedy(str(error))}")
        if self._state.pending:
            pool = await self._add_evidence(pool_id, pool)
            self._inbox.tell(PoolPolled(replace(pool, resize_errors=self._resize_errors)))
        return self._scaler.needed(pool) <= pool.target_nodes

    def _give_up(self, message: str) -> None:
        self._inbox.tell(PoolGone(AllocationError(message.strip())))

    async def _add_evidence(self, pool_id: str, pool: PoolView) -> PoolView:
        nodes: list[NodeView] = list(pool.nodes)
        failed = [index for index, node in enumerate(nodes) if node.state is NodeState.START_TASK_FAILED]
        if failed:
            # One node's stderr stands for them all.
            example = await self._pools.with_start_task_stderr(pool_id, nodes[failed[0]])
            for index in failed:
                if nodes[index].error == pool.nodes[failed[0]].error:
                    nodes[index] = replace(nodes[index], error=example.error)
        slots = self._placement.shape.slots_per_node
        room = any(node.state is NodeState.READY and node.busy_slots < slots for node in nodes)
        failures = await self._pools.preparation_failures(self._jobs.id, pool_id) if room else ()
        return replace(pool, nodes=tuple(nodes), preparation_failures=failures)
