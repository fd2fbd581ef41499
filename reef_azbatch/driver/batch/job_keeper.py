"""Creates the job, keeps moving its lease ahead, and ends it."""

import asyncio
import math

from reef_azbatch.cloud.calls import persist
from reef_azbatch.cloud.jobs import Jobs
from reef_azbatch.cloud.placement import Placement
from reef_azbatch.cloud.task_options import TaskCommand
from reef_azbatch.driver.loop.job_loop import JobLoop, ServiceErrors
from reef_azbatch.errors import ServiceError, TransientError
from reef_azbatch.settings import Account
from reef_azbatch.units import format_seconds


class JobKeeper:
    def __init__(self, loop: JobLoop, jobs: Jobs, placement: Placement, account: Account) -> None:
        self._loop = loop
        self._jobs = jobs
        self._placement = placement
        self._retry_timeout = account.service_timeout
        self._errors = ServiceErrors(loop, "creating the job")
        self._head: TaskCommand | None = None
        self._attempt: asyncio.Task[None] | None = None
        self._keeping: asyncio.Task[None] | None = None
        self.created = asyncio.Event()

    async def start(self, head: TaskCommand | None) -> None:
        """Raises if Batch refuses the job. After a passing failure, creation goes on in the background."""
        self._head = head
        try:
            await self._try_to_create()
        except TransientError as error:
            self._keeping = self._loop.spawn(self._keep(error))
        else:
            self._keeping = self._loop.spawn(self._keep(None))

    async def end(self) -> None:
        if self._attempt is None:
            return
        if self._keeping:
            self._keeping.cancel()
        # A create that is still on its way could land after the terminate.
        await asyncio.wait([self._attempt], timeout=self._retry_timeout)
        try:
            if self.created.is_set() or await self._jobs.is_ours(retry_timeout=self._retry_timeout):
                await self._jobs.terminate(retry_timeout=self._retry_timeout)
        except ServiceError as error:
            backstop = (
                "It has no lease, so it"
                if self._jobs.timeouts.lease == math.inf
                else f"Its lease ends it within {format_seconds(self._jobs.timeouts.lease)}; until then it"
            )
            raise ServiceError(
                f"{error} {backstop} may be billing. To end it: az batch job stop --job-id {self._jobs.id}",
                error.status,
                error.code,
            ) from None

    async def _try_to_create(self) -> None:
        create = self._jobs.create(self._placement, self._jobs.timeouts.lease, self._head)
        self._attempt = asyncio.create_task(create)
        await asyncio.shield(self._attempt)
        self.created.set()

    async def _keep(self, failure: TransientError | None) -> None:
        if failure:
            self._errors.note(failure)
            await asyncio.sleep(failure.retry_after)
            await persist(self._try_to_create, on_trouble=self._errors.note)
            self._errors.clear()
        await self._jobs.keep_lease()
