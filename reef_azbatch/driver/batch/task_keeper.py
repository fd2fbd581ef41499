"""Adds the containers' tasks in bulk, and terminates them."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from itertools import islice
from typing import Any

from reef_azbatch.cloud.calls import persist
from reef_azbatch.cloud.tasks import MAX_TASKS_PER_ADD, Tasks, TaskSpec
from reef_azbatch.core.effects import AddTask
from reef_azbatch.core.inputs import TaskAdded, TaskRejected
from reef_azbatch.driver.link.shim_task import ShimTask
from reef_azbatch.driver.loop.job_loop import JobLoop, ServiceErrors
from reef_azbatch.errors import AllocationError, PassingError, ServiceError

log = logging.getLogger(__name__)

PARALLEL_ADDS = 4
PARALLEL_TERMINATIONS = 16


class TaskKeeper:
    def __init__(self, loop: JobLoop, tasks: Tasks, shim_task: ShimTask) -> None:
        self._loop = loop
        self._tasks = tasks
        self._shim_task = shim_task
        self._unsent: dict[str, AddTask] = {}
        self._adders = 0
        self._terminations = asyncio.Semaphore(PARALLEL_TERMINATIONS)
        self._under_way: set[asyncio.Task[None]] = set()
        self._errors = ServiceErrors(loop, "adding tasks")

    def add(self, task: AddTask) -> None:
        self._unsent[task.task_id] = task
        if self._adders < PARALLEL_ADDS:
            self._adders += 1
            self._spawn(self._add_unsent())

    def withdraw(self, task_id: str) -> None:
        if self._unsent.pop(task_id, None):
            self._loop.tell(TaskRejected(task_id, AllocationError("It was cancelled.")))

    def terminate(self, task_id: str) -> None:
        self._spawn(self._terminate(task_id))

    async def finish(self, timeout: float) -> None:
        """Let adds and terminations finish: ending a job leaves its queued tasks active for ever."""
        now = asyncio.get_running_loop().time
        deadline = now() + timeout
        while self._shim_task.route.ready.is_set() and self._under_way and now() < deadline:
            await asyncio.wait(self._under_way, timeout=deadline - now())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._under_way.add(task := self._loop.spawn(work))
        task.add_done_callback(self._under_way.discard)

    async def _add_unsent(self) -> None:
        await self._shim_task.route.ready.wait()
        while ids := list(islice(self._unsent, MAX_TASKS_PER_ADD)):
            specs = {id: self._shim_task.build(self._unsent.pop(id)) for id in ids}
            await persist(partial(self._send, specs), on_trouble=self._errors.note)
            self._errors.clear()
        self._adders -= 1

    async def _send(self, specs: dict[str, TaskSpec]) -> None:
        """Remove from `specs` each task whose fate is known, and raise if any is left."""
        passing = None
        for task_id, error in (await self._tasks.add(list(specs.values()), self._errors.note)).items():
            if isinstance(error, PassingError):
                passing = error
            else:
                del specs[task_id]
                self._loop.tell(TaskRejected(task_id, error) if error else TaskAdded(task_id))
        if passing:
            raise passing

    async def _terminate(self, task_id: str) -> None:
        async with self._terminations:
            try:
                await self._tasks.terminate(task_id)
            except ServiceError as error:
                log.warning("%s It will end with the job.", error)
