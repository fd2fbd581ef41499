"""Explains why a submitted driver has not started, or why it ended without storing an outcome."""

from dataclasses import replace

from reef_azbatch.cloud.inventory import JobFacts
from reef_azbatch.core.notices import WaitReason
from reef_azbatch.core.views import JobState, NodeState, TaskView
from reef_azbatch.core.waiting import ordinary_reason, pool_troubles
from reef_azbatch.jobs.account import Account
from reef_azbatch.jobs.liveness import describe_end
from reef_azbatch.jobs.records import FAILURE, TASK_ID

DELETED = "Its Batch job has been deleted."


async def why_waiting(account: Account, job: JobFacts) -> str:
    """What keeps the driver's task in the queue."""
    if job.view.pool_failure:
        return _refused(job)
    if job.view.state is JobState.DISABLED:
        return f"The job is disabled. To go on: az batch job enable --job-id {job.id}"
    pools, pool_id = account.pools, job.pool_id
    pool = await pools.read(pool_id, retry_timeout=account.retry_timeout) if pool_id else None
    if pool_id is None or pool is None:
        if job.owns_pool:
            return "The job's pool is not there yet."
        return f"Pool {pool_id!r} has been deleted. Create it again, or cancel the job."
    dedicated = tuple(node for node in await pools.nodes(pool_id) if not node.spot)
    view = await pools.with_errors(job.id, pool_id, replace(pool.view, nodes=dedicated))
    name = f"pool {pool_id!r}"
    reasons = list(pool_troubles(name, view)) or [ordinary_reason(name, view, 1)]
    if reasons[0].reason is WaitReason.POOL_EMPTY:
        return (
            "The pool has no dedicated node yet. One that scales itself looks at its queue every few minutes."
        )
    return " ".join(["It needs a slot of a dedicated node.", *(reason.message for reason in reasons)])


async def is_stuck(account: Account, job: JobFacts) -> bool:
    """Whether the driver's queued task can never start. Nobody else resizes or mends a job's own pool."""
    if job.view.pool_failure:
        return True
    if not job.owns_pool or job.pool_id is None:
        return False
    pool = await account.pools.read(job.pool_id, retry_timeout=account.retry_timeout)
    if pool is None or pool.view.resizing:
        return False
    if not (nodes := await account.pools.nodes(job.pool_id)):
        return bool(pool.view.resize_errors)
    unprepared = dict(await account.pools.preparation_failures(job.id, job.pool_id))
    return all(node.state is NodeState.START_TASK_FAILED or node.id in unprepared for node in nodes)


async def why_ended(account: Account, job_id: str, job: JobFacts | None, *, started: bool) -> str:
    """For a job that is over, although its runner stored no outcome."""
    if report := await account.records(job_id).content(FAILURE):
        return f"Its task failed:\n{report.decode(errors='replace').strip()}"
    if job is None or job.view.state is JobState.DELETED:
        return DELETED
    if job.view.pool_failure:
        return _refused(job)
    if job.view.head_exited:
        tasks = account.tasks(job_id)
        ending = _describe(await tasks.read(TASK_ID))
        tail = (await tasks.stderr_tail(TASK_ID)).strip()
        return f"{ending} The end of its stderr:\n{tail}" if tail else ending
    if job.view.lease_expired and not started:
        return (
            f"{describe_end(job)} No dedicated node was ready in time: check the account's quota and the "
            "pool's start task with `reef-azbatch check`, or raise allocation_timeout."
        )
    return describe_end(job)


def _refused(job: JobFacts) -> str:
    return f"Batch refused the job's pool. {job.view.pool_failure}"


def _describe(task: TaskView) -> str:
    if task.exit_code or not task.failure_code:
        return f"Its task exited with code {task.exit_code}."
    return f"Its task failed. {task.failure_code}: {task.failure_message}."
