"""One of Parsl's blocks: a fleet of containers with a worker pool in each, and its state in Parsl's terms."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from parsl.jobs.states import JobState, JobStatus

from reef_azbatch import (
    AllocationTimeout,
    Container,
    Event,
    Exited,
    Fleet,
    LaunchFailed,
    Lost,
    Output,
    Process,
    ReefError,
    ResourceManager,
    Started,
)

log = logging.getLogger(__name__)


class Block:
    """Not thread-safe. `logs` is the path of its two output files, without their endings.

    A block that does not come in time asks again if `others_run`, since failed blocks would end the workflow.
    """

    def __init__(
        self,
        manager: ResourceManager,
        size: int,
        launch: Callable[..., Process],
        logs: Path | None,
        others_run: Callable[[], bool],
        **options: Any,
    ) -> None:
        self._paths = {"stdout": f"{logs}.out", "stderr": f"{logs}.err"} if logs else {}
        for path in self._paths.values():
            Path(path).touch()
        self._size = size
        self._others_run = others_run
        self._running: set[Container] = set()
        self._exit_code: int | None = None
        self._end: tuple[JobState, str] | None = None
        self.fleet = Fleet(manager, size, start=partial(launch, on_output=self._write), **options)

    @property
    def running(self) -> bool:
        return bool(self._running) and not self._end

    def status(self, waiting: str | None) -> JobStatus:
        """A new object each time, since Parsl changes it."""
        if self._end:
            state, message = self._end
            paths = self._paths.get("stdout"), self._paths.get("stderr")
            return JobStatus(state, message, self._exit_code, *paths)
        return JobStatus(JobState.RUNNING) if self._running else JobStatus(JobState.PENDING, waiting)

    def end(self, state: JobState, message: str) -> None:
        """Only the first ending counts."""
        if self._end is None:
            self._end = state, message
            self.fleet.scale(0)

    def observe(self, event: Event) -> None:
        """Take an event of one of this block's containers."""
        if self._end:
            return
        match event:
            case Started(container=container):
                self._running.add(container)
            case Exited(container=container) | LaunchFailed(container=container) | Lost(container=container):
                self._running.discard(container)
                self._exit_code = event.exit_code if isinstance(event, Exited) else None
        if isinstance(event, Exited) and not event.ok:
            news = f"The worker pool in container {event.container.id} {event.message}.\n{event.stderr_tail}"
            log.warning("%s", news.strip())
        try:
            self.fleet.observe(event)
        except ReefError as error:
            if isinstance(error, AllocationTimeout) and self._others_run():
                log.warning("%s", error)
                self.fleet.scale(self._size)
            else:
                log.error("A block has failed. %s", error)
                self.end(JobState.FAILED, str(error))
        if self.fleet.size:
            return
        if isinstance(event, Exited):
            self.end(JobState.COMPLETED, f"The worker pool {event.message}.")
        else:
            why = event.message if isinstance(event, Lost) else getattr(event, "error", "The job has ended.")
            self.end(JobState.FAILED, str(why))

    def _write(self, output: Output) -> None:
        if path := self._paths.get(output.stream):
            with open(path, "ab") as file:
                file.write(output.data)
