"""Whose a job is, and whether its driver is alive."""

import math
from enum import Enum

from reef_azbatch.cloud.inventory import JobFacts
from reef_azbatch.cloud.jobs import (
    FORMAT_KEY,
    FORMAT_VERSION,
    LEASE_KEY,
    ORPHAN_TIMEOUT_KEY,
    renewal_interval,
)
from reef_azbatch.core.views import TaskState
from reef_azbatch.jobs.account import Account
from reef_azbatch.jobs.records import SUBMITTED_KEY, TASK_ID
from reef_azbatch.units import format_seconds

# A gateway waits this much longer for its driver than the shims do.
ORPHAN_MARGIN = 1.25
# The limit is kept in whole seconds, and so is the service's clock.
CLOCK_GRAIN_SECONDS = 2.0


class State(str, Enum):
    """How a job of the account stands, which decides whether `clean` may end it."""

    LIVE = "live"
    ORPHANED = "orphaned"
    UNKNOWN = "unknown"
    FINISHED = "finished"
    FOREIGN = "foreign"


async def read_state(account: Account, job: JobFacts) -> tuple[State, str]:
    """Returns the state and the reason for it. A job is never called orphaned while there is doubt."""
    version = job.metadata.get(FORMAT_KEY)
    if version is None:
        return State.FOREIGN, "It was not made by reef-azbatch."
    if version != FORMAT_VERSION:
        return State.UNKNOWN, f"It was made by a newer reef-azbatch (format {version}). Upgrade to read it."
    if job.view.is_over:
        return State.FINISHED, describe_end(job)

    lease, margin = _seconds(job, LEASE_KEY), ORPHAN_MARGIN * _seconds(job, ORPHAN_TIMEOUT_KEY)
    leased = math.isfinite(lease + margin + job.expires)
    # A submitted job's first lease is longer, so until its runner starts this is below zero.
    silence = account.batch.now() - (job.expires - lease)
    if leased and silence <= renewal_interval(lease) + margin + CLOCK_GRAIN_SECONDS:
        return State.LIVE, "Its lease is being renewed."
    if SUBMITTED_KEY in job.metadata:
        # Batch itself starts a runner again, and ends the job if that fails.
        task = await account.soon(account.tasks(job.id).read(TASK_ID))
        starting = account.batch.now() - task.changed_at <= _seconds(job, SUBMITTED_KEY) + margin
        if task.state is TaskState.QUEUED or (task.state is TaskState.RUNNING and (starting or not leased)):
            return State.LIVE, "Batch is running its driver's task, or is about to."
    if not leased:
        return State.UNKNOWN, "It has no lease, so nothing shows whether its driver is alive."
    return State.ORPHANED, f"Its lease has not been renewed for {format_seconds(silence)}."


def describe_end(job: JobFacts) -> str:
    if job.view.lease_expired:
        return "Its lease ran out, so Batch ended it."
    return f"It has ended ({job.view.end_reason})." if job.view.end_reason else "It has ended."


def _seconds(job: JobFacts, key: str) -> float:
    try:
        return float(job.metadata[key])
    except (KeyError, ValueError):
        return math.inf
