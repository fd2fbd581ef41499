"""One of Parsl's blocks: a fleet of containers with a worker pool in each, and its state in Parsl's terms."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from parsl.jobs.states import JobState, JobStatus

from reef_azbatch import (
    AllocationFailed,
    AllocationTimeout,
    Event,
    Exited,
    Fleet,
    LaunchFailed,
    Lost,
    Output,
    Process,
    ResourceManager,
)

log = logging.getLogger(__name__)


class Block:
    """Hold `lock` for every method. `logs` is the path of its two output files, without their endings.

    A block that does not come in time asks again if `others_run`, since failed blocks would end the workflow.
    """

    def __init__(
        self,
        manager: ResourceManager,
        size: int,
        launch: Callable[..., Process],
        logs: Path | None,
        others_run: Callable[[], bool],
        lock: AbstractContextManager[object],
        on_event: Callable[[Event], None],
        **options: Any,
    ) -> None:
        self._paths = {"stdout": f"{logs}.out", "stderr": f"{logs}.err"} if logs else {}
        for path in self._paths.values():
            Path(path).touch()
        self._size = size
        self._others_run = others_run
        self._end: tuple[JobState, str] | None = None
        self._lock = lock
        self._on_provider_event = on_event
        self._last = JobState.FAILED, "The job has ended."  # How it ends if its fleet is empty now.
        self._exit_code: int | None = None
        start = partial(launch, on_output=self._write)
        self.fleet = Fleet(
            manager, size, start=start, on_event=self._on_event, on_failure=self._on_failure, **options
        )

    @property
    def running(self) -> bool:
        return bool(self.fleet.containers)

    def status(self, waiting: str | None) -> JobStatus:
        """A new object each time, since Parsl changes it."""
        if not self.fleet.members and not self.fleet.failure:
            self.end(*self._last)
        if self._end:
            state, message = self._end
            paths = self._paths.get("stdout"), self._paths.get("stderr")
            return JobStatus(state, message, self._exit_code, *paths)
        return JobStatus(JobState.RUNNING) if self.running else JobStatus(JobState.PENDING, waiting)

    def end(self, state: JobState, message: str) -> None:
        """Only the first ending counts."""
        if self._end is None:
            self._end = state, message
            self.fleet.scale(0)

    def _on_event(self, event: Event) -> None:
        with self._lock:
            self._on_provider_event(event)
            if self._end:
                return
            match event:
                case Exited(container=container, exit_code=code):
                    self._last = JobState.COMPLETED, f"The worker pool {event.message}."
                    self._exit_code = code
                    if not event.ok:
                        news = f"{event.message}.\n{event.stderr_tail}".strip()
                        log.warning("The worker pool in container %s %s", container.id, news)
                case Lost(message=why) | LaunchFailed(error=why) | AllocationFailed(error=why):
                    self._last, self._exit_code = (JobState.FAILED, str(why)), None

    def _on_failure(self, error: Exception) -> None:
        with self._lock:
            if isinstance(error, AllocationTimeout) and self._others_run() and not self._end:
                log.warning("%s", error)
                self.fleet.scale(self._size)
            else:
                log.error("A block has failed. %s", error)
                self.end(JobState.FAILED, str(error))

    def _write(self, output: Output) -> None:
        if path := self._paths.get(output.stream):
            with open(path, "ab") as file:
                file.write(output.data)
