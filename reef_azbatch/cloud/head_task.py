"""The job manager task: a gateway, or a submitted driver."""

from datetime import timedelta

from reef_azbatch.cloud.sdk import models
from reef_azbatch.cloud.task_options import TaskCommand, packages, task_fields
from reef_azbatch.settings import Environment


def head_task(environment: Environment, task_id: str, command: TaskCommand) -> models.BatchJobManagerTask:
    return models.BatchJobManagerTask(
        id=task_id,
        **task_fields(environment, command),
        application_package_references=packages(environment),
        constraints=models.BatchTaskConstraints(
            retention_time=timedelta(seconds=environment.task_retention), max_task_retry_count=0
        ),
        required_slots=1,
        kill_job_on_completion=True,
        # By default it would take a whole node, and might be evicted.
        run_exclusive=False,
        allow_low_priority_node=False,
    )
