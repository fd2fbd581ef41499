"""The tasks of the driver's job: one for each container."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial

from reef_azbatch.cloud.batch import Batch, read_tail
from reef_azbatch.cloud.calls import OnTrouble, call, ignoring
from reef_azbatch.cloud.replies import LIVE_TASK_FIELDS, TASK_FIELDS, read_task, word
from reef_azbatch.cloud.sdk import models
from reef_azbatch.cloud.task_options import TaskCommand, scheduled_task_fields
from reef_azbatch.core.views import TaskState, TaskView
from reef_azbatch.errors import ServiceError, TransientError
from reef_azbatch.settings import Environment

MAX_TASKS_PER_ADD = 100


@dataclass(frozen=True)
class TaskSpec:
    id: str
    command: TaskCommand
    slots: int


def _build(spec: TaskSpec, environment: Environment) -> models.BatchTaskCreateOptions:
    fields = scheduled_task_fields(environment, spec.command)
    return models.BatchTaskCreateOptions(id=spec.id, required_slots=spec.slots, **fields)


def read_add_result(result: models.BatchTaskCreateResult) -> ServiceError | None:
    status = word(result.status)
    error = result.error or models.BatchError()
    code = error.code or ""
    # Ids are ours alone within the job, so `TaskExists` answers an earlier try whose reply was lost.
    if status == "success" or code == "TaskExists":
        return None
    text = ((error.message and error.message.value) or "").partition("\n")[0]
    details = "".join(f" {item.key}: {item.value}." for item in error.error_values or ())
    message = f"Batch rejected the task of container {result.task_id} ({code}): {text}{details}"
    return (ServiceError if status == "clienterror" else TransientError)(message, code=code)


class Tasks:
    def __init__(self, batch: Batch, job_id: str, environment: Environment) -> None:
        self._environment = environment
        self._client = batch.client
        self._job_id = job_id

    async def add(self, specs: Sequence[TaskSpec], on_trouble: OnTrouble) -> dict[str, ServiceError | None]:
        """Add up to MAX_TASKS_PER_ADD tasks, and return what became of each: None if it now exists.

        A task with a TransientError may be sent again. The SDK's `create_tasks` would hide rejections.
        """
        group = models.BatchTaskGroup(task_values=[_build(spec, self._environment) for spec in specs])
        add = partial(self._client.create_task_collection, self._job_id, group)
        try:
            reply = await call("add tasks", add, on_trouble=on_trouble)
        except ServiceError as error:
            if error.status != 413 or len(specs) == 1:
                return {spec.id: error for spec in specs}
            half = len(specs) // 2
            return await self.add(specs[:half], on_trouble) | await self.add(specs[half:], on_trouble)
        results = {result.task_id: read_add_result(result) for result in reply.result_values or ()}
        unanswered = TransientError("Batch's reply left out a task that was added.")
        return {spec.id: results.get(spec.id, unanswered) for spec in specs}

    async def changed_since(self, service_time: float, on_trouble: OnTrouble) -> list[TaskView]:
        since = datetime.fromtimestamp(service_time, timezone.utc)
        condition = f"stateTransitionTime ge DateTime'{since:%Y-%m-%dT%H:%M:%SZ}'"
        return await self._list(condition, TASK_FIELDS, on_trouble)

    async def unfinished(self, on_trouble: OnTrouble | None = None) -> list[TaskView]:
        return await self._list("state ne 'completed'", LIVE_TASK_FIELDS, on_trouble)

    async def read(self, task_id: str) -> TaskView:
        read = partial(self._client.get_task, self._job_id, task_id, select=TASK_FIELDS)
        with ignoring("TaskNotFound", "JobNotFound"):
            return read_task(await call(f"read task {task_id}", read))
        return TaskView(task_id, TaskState.DELETED)

    async def terminate(self, task_id: str) -> None:
        """Terminate rather than delete, which can take ten minutes. A task that has ended is no error."""
        terminate = partial(self._client.terminate_task, self._job_id, task_id)
        with ignoring(404, 409):
            await call(f"terminate task {task_id}", terminate)

    async def stderr_tail(self, task_id: str) -> str:
        client = self._client
        return await read_tail(
            client.get_task_file_properties, client.download_task_file, self._job_id, task_id, "stderr.txt"
        )

    async def _list(self, condition: str, fields: list[str], on_trouble: OnTrouble | None) -> list[TaskView]:
        async def pages() -> list[TaskView]:
            tasks = self._client.list_tasks(self._job_id, filter=condition, select=fields)
            return [read_task(task) async for task in tasks]

        with ignoring("JobNotFound"):
            return await call("list the job's tasks", pages, on_trouble=on_trouble)
        return []
