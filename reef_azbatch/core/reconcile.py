"""Holds Batch's view against ours. The stream is the fast path; this is the backstop."""

import math

from reef_azbatch.core import gangs, inputs
from reef_azbatch.core.effects import PollNow
from reef_azbatch.core.endings import Effects, conclude, examine, fail_job, lose
from reef_azbatch.core.events import AllocationFailed
from reef_azbatch.core.state import ContainerRecord, Phase, Shim, State, Symptom
from reef_azbatch.core.verdicts import job_failure, verdict
from reef_azbatch.core.views import TaskState, TaskView
from reef_azbatch.core.waiting import tell_why


def on_polled(state: State, poll: inputs.Polled) -> Effects:
    state.job = poll.job
    for task in poll.tasks:
        if task.is_over:
            state.departing.pop(task.id, None)
        if record := state.containers.get(task.id):
            yield from _reconcile_task(state, record, task, poll.began_at)
    if failure := job_failure(state, poll.job, None):
        yield from fail_job(state, failure)


def _reconcile_task(state: State, record: ContainerRecord, task: TaskView, began_at: float) -> Effects:
    if task.state is TaskState.DELETED:
        if record.id in state.adding:
            return
    elif record.task and task.changed_at < record.task.changed_at:
        return
    state.adding.discard(record.id)
    restarted = record.task is None or task.changed_at != record.task.changed_at
    record.task = task
    if task.is_over:
        yield from examine(record, Symptom.TASK_CHANGED)
    elif record.shim is None:
        # A requeue before ONLINE costs nothing: the next run's shim is as good.
        if task.state is TaskState.QUEUED:
            record.task_running_since = math.inf
        elif restarted:
            record.task_running_since = state.now
    elif began_at > record.shim.online_at:
        if _was_requeued(record.shim, task):
            yield from examine(record, Symptom.TASK_CHANGED)
        elif task.state is TaskState.RUNNING and task.node_id == record.shim.node_id:
            record.shim.seen_running = True


def _was_requeued(shim: Shim, task: TaskView) -> bool:
    if task.state is TaskState.RUNNING:
        return False  # If that is a second run, its shim will say so, or ours will fall silent.
    if (before := shim.task_before) and (task.state, task.changed_at) == (before.state, before.changed_at):
        return False  # The requeue that led to this run.
    # Batch's view can lag behind a shim's ONLINE, so `queued` alone proves nothing.
    return shim.seen_running or (task.ran_before and not shim.connected)


def on_examined(state: State, record: ContainerRecord, examined: inputs.Examined) -> Effects:
    if record.symptom is None:
        return
    evidence = examined.evidence
    # The task is read first, so a poll may have shown its end while the rest was gathered.
    if evidence.task and (evidence.task.is_over or not (record.task and record.task.is_over)):
        record.task = evidence.task
    if failure := job_failure(state, evidence.job, record.task):
        yield from fail_job(state, failure)
    if record.id not in state.containers:
        return
    cause, message, error = verdict(state, record, evidence)
    if record.gang and gangs.is_worth_replacing(record, cause):
        yield from gangs.replace_member(state, record.gang, record)
    else:
        yield from lose(state, record, cause, message, error)


def on_pool_polled(state: State, poll: inputs.PoolPolled) -> Effects:
    if state.pending:
        state.pool = poll.pool
        yield from tell_why(state)


def on_pool_gone(state: State, gone: inputs.PoolGone) -> Effects:
    for record in state.live():
        if record.phase is Phase.REQUESTED:
            yield from conclude(state, record, AllocationFailed(record.handle, gone.error))


def on_driver_paused(state: State, paused: inputs.DriverPaused) -> Effects:
    # A driver that is starved rather than stopped wakes in bursts; those make one pause.
    same_pause = state.now - state.woke_at < state.rules.shim_timeout
    state.last_pause = paused.seconds + (state.last_pause if same_pause else 0.0)
    state.woke_at = state.now
    if paused.seconds >= state.rules.shim_timeout / 3:
        state.forgive_silence()  # That is long enough for them to have dropped their streams.
        yield PollNow()
