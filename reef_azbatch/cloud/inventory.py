"""All the jobs of an account, whoever made them."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from reef_azbatch.cloud.batch import Batch
from reef_azbatch.cloud.calls import call, ignoring
from reef_azbatch.cloud.replies import read_job, word
from reef_azbatch.cloud.sdk import models
from reef_azbatch.core.views import JobView

_FIELDS = ["id", "state", "creationTime", "constraints", "metadata", "poolInfo", "executionInfo"]
# Batch writes "no limit" as a duration of thousands of years.
_NO_LIMIT_SECONDS = 100 * 365 * 86400


@dataclass(frozen=True)
class JobFacts:
    id: str
    view: JobView
    completed: bool  # Ended, and no longer releasing its nodes.
    created: float  # By the service's clock, as is `expires`.
    expires: float
    metadata: Mapping[str, str]
    pool_id: str | None
    owns_pool: bool


def _read(job: models.BatchJob) -> JobFacts:
    limit = job.constraints.max_wall_clock_time if job.constraints else None
    seconds = limit.total_seconds() if limit else math.inf
    info, created = job.execution_info, job.creation_time.timestamp()
    auto = job.pool_info.auto_pool_specification
    return JobFacts(
        id=job.id,
        view=read_job(job),
        completed=word(job.state) == "completed",
        created=created,
        expires=created + seconds if seconds < _NO_LIMIT_SECONDS else math.inf,
        metadata={item.name: item.value for item in job.metadata or ()},
        pool_id=(info.pool_id if info else None) or job.pool_info.pool_id,
        owns_pool=auto is not None and not auto.keep_alive,
    )


class Inventory:
    def __init__(self, batch: Batch, *, retry_timeout: float) -> None:
        self._client = batch.client
        self._retry_timeout = retry_timeout

    async def jobs(self) -> list[JobFacts]:
        async def pages() -> list[JobFacts]:
            return [_read(job) async for job in self._client.list_jobs(select=_FIELDS)]

        return await call("list the account's jobs", pages, retry_timeout=self._retry_timeout)

    async def job(self, job_id: str) -> JobFacts | None:
        read = partial(self._client.get_job, job_id, select=_FIELDS)
        with ignoring("JobNotFound"):
            return _read(await call(f"read job {job_id}", read, retry_timeout=self._retry_timeout))
        return None

    async def probe(self) -> None:
        """The cheapest call that proves the credential."""

        async def first() -> None:
            async for _ in self._client.list_jobs(select=["id"], max_results=1):
                break

        await call("list the account's jobs", first, retry_timeout=self._retry_timeout)

    async def delete_job(self, job_id: str) -> None:
        await self._delete(f"delete job {job_id}", partial(self._client.begin_delete_job, job_id))

    async def delete_pool(self, pool_id: str) -> None:
        await self._delete(f"delete pool {pool_id!r}", partial(self._client.begin_delete_pool, pool_id))

    async def _delete(self, what: str, operation: Callable[[], Awaitable[object]]) -> None:
        """Returns once Batch has accepted. What is gone, or going, is no error."""
        with ignoring(404, "JobBeingDeleted", "PoolBeingDeleted"):
            await call(what, operation, retry_timeout=self._retry_timeout)
