"""Carries out the effects on one pool, and on the job that the run has in it."""

import asyncio
import contextlib
from dataclasses import replace

from reef_azbatch.cloud.jobs import Jobs
from reef_azbatch.cloud.placement import Placement
from reef_azbatch.cloud.pools import Pools
from reef_azbatch.cloud.tasks import Tasks
from reef_azbatch.core import effects
from reef_azbatch.core.inputs import Examined
from reef_azbatch.core.views import Evidence, TaskState
from reef_azbatch.driver.batch.node_finder import NodeFinder
from reef_azbatch.driver.batch.poller import Poller
from reef_azbatch.driver.batch.pool_keeper import PoolKeeper
from reef_azbatch.driver.batch.task_keeper import ShimTask, TaskKeeper
from reef_azbatch.driver.loop.job_loop import JobLoop
from reef_azbatch.errors import ServiceError

# A loss is reported with a vaguer cause rather than later than this.
LONGEST_EXAMINATION_SECONDS = 10.0
PARALLEL_EXAMINATIONS = 32


class PoolEffects:
    def __init__(
        self,
        loop: JobLoop,
        jobs: Jobs,
        tasks: Tasks,
        placement: Placement,
        shim_task: ShimTask,
        interval: float,
    ) -> None:
        self._loop = loop
        self._jobs = jobs
        self._tasks = tasks
        self._pools = pools = Pools(jobs.batch)
        self.task_keeper = TaskKeeper(loop, tasks, shim_task)
        self._poller = Poller(loop, jobs, tasks, shim_task.route, interval)
        self._pool_keeper = PoolKeeper(loop, jobs, pools, interval, placement.resize_delay)
        self._nodes = NodeFinder(loop, jobs, pools, placement.shape, interval)
        self._examinations = asyncio.Semaphore(PARALLEL_EXAMINATIONS)

    async def run(self, pool: str) -> None:
        """Call once the job exists."""
        await asyncio.gather(self._poller.run(pool), self._pool_keeper.run(pool), self._nodes.run())

    def carry_out(self, effect: effects.BatchEffect) -> None:
        match effect:
            case effects.AddTask():
                self.task_keeper.add(effect)
                self._pool_keeper.wake.set()
            case effects.WithdrawTask(_, task_id):
                self.task_keeper.withdraw(task_id)
            case effects.TerminateTask(_, task_id):
                self.task_keeper.terminate(task_id)
            case effects.FindNode(_, task_id, node_id):
                self._nodes.find(task_id, node_id)
            case effects.Examine(_, task_id, node_id):
                self._loop.spawn(self._examine(task_id, node_id))
            case effects.PollSoon():
                self._poller.wake.set()
            case effects.Poll():
                self._poller.polls.append(effect)
            case effects.PoolEffect():
                self._pool_keeper.work.append(effect)

    async def _examine(self, task_id: str, node_id: str | None) -> None:
        evidence = Evidence()

        async def gather() -> None:
            nonlocal evidence
            async with self._examinations:
                task = await self._tasks.read(task_id)
                evidence = replace(evidence, task=task)
                evidence = replace(evidence, job=await self._jobs.read())
                if node_id and (pool_id := await self._jobs.pool_id()):
                    evidence = replace(evidence, node=await self._pools.node(pool_id, node_id))
                if task.state in (TaskState.RUNNING, TaskState.COMPLETED):
                    evidence = replace(evidence, stderr_tail=await self._tasks.stderr_tail(task_id))

        with contextlib.suppress(ServiceError, asyncio.TimeoutError):
            await asyncio.wait_for(gather(), LONGEST_EXAMINATION_SECONDS)
        self._loop.tell(Examined(task_id, evidence))
