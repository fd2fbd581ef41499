"""One formation of a gang: survey the nodes, launch every rank, and stop them all if one goes."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from reef_azbatch.core.notices import Cause, EndReason
from reef_azbatch.driver.container import Container, Request
from reef_azbatch.driver.events import (
    Allocated,
    AllocationFailed,
    Event,
    EvictionNotice,
    Exited,
    FinalEvent,
    LaunchFailed,
    Lost,
    Released,
)
from reef_azbatch.errors import BadInput, ContainerUnavailable, ReefError
from reef_azbatch.work.gang.rendezvous import Survey, survey_command, variables
from reef_azbatch.work.retry import JOB_IS_OVER

SURVEY_TAG = object()
SURVEY_SECONDS = 120


@dataclass(frozen=True)
class GangFailure:
    message: str
    exited: Exited | None = None  # If a rank's own failure was the cause.
    final: bool = False  # Whether someone asked for it, so that a restart would be unwelcome.
    job_ended: bool = False  # Whether the message tells of the job's end.


@dataclass
class Attempt:
    """`launch` gets every member and its variables, in rank order.

    Attributes:
        held: The containers that have not ended. The attempt is over when there are none.
        exits: Of the ranks that have ended without being lost.
        error: Why the gang never formed.
    """

    request: Request
    launch: Callable[[list[Container], list[dict[str, str]]], None]
    grace: float
    stop_on_notice: bool

    def __post_init__(self) -> None:
        self.held = set(self.request.containers)
        self._surveys: dict[Container, Survey] = {}
        self.exits: dict[int, Exited] = {}
        self.failure: GangFailure | None = None
        self.error: ReefError | None = None

    def observe(self, event: Event) -> None:
        if isinstance(event, FinalEvent):
            self.held.discard(event.container)
        try:
            self._react(event)
        except ContainerUnavailable:
            self.stop(GangFailure("The gang's containers were released before it had started.", final=True))
        except BadInput as error:
            self.stop(GangFailure(f"The ranks could not be launched. {error}", final=True))

    def stop(self, failure: GangFailure, grace: float | None = None) -> None:
        self.failure = self.failure or failure
        for container in self.held:
            container.release(self.grace if grace is None else grace)

    def _react(self, event: Event) -> None:
        match event:
            case Allocated(container=container) if not self.failure:
                container.launch(survey_command(container), timeout=SURVEY_SECONDS, tag=SURVEY_TAG)
            case Exited(process=process) if process.tag is SURVEY_TAG:
                self._on_surveyed(event)
            case Exited(container=container, process=process) if process.tag == container.rank:
                self._on_exit(event)
            case LaunchFailed(container=container, error=error):
                self.stop(GangFailure(f"Rank {container.rank} did not start. {error}"))
            case EvictionNotice(container=container, seconds_left=seconds):
                if self.stop_on_notice and container.rank not in self.exits:
                    message = f"Azure announced the eviction of node {container.node.id}, with rank"
                    # The other half is for storing the outputs.
                    self.stop(GangFailure(f"{message} {container.rank}."), min(self.grace, seconds / 2))
            case Lost(container=container, cause=cause, message=message) if container.rank not in self.exits:
                # Its peers often notice first, and fail. The loss is the cause all the same.
                if cause.by_platform and self.failure and self.failure.exited and not self.failure.final:
                    self.failure = None
                job_ended = cause in (*JOB_IS_OVER, Cause.ABANDONED)
                self.stop(GangFailure(f"Rank {container.rank} was lost. {message}", job_ended=job_ended))
            case Released(container=container) if container.rank not in self.exits:
                self.stop(
                    GangFailure("The gang's containers were released before it had finished.", final=True)
                )
            case AllocationFailed(error=error):
                self.error = error

    def _on_surveyed(self, exited: Exited) -> None:
        if not exited.ok:
            what = f"The look at rank {exited.container.rank}'s network {exited.message}."
            self.stop(GangFailure(f"{what} {exited.stderr_tail.strip()}".strip()))
            return
        self._surveys[exited.container] = Survey(**json.loads(exited.process.stdout))
        if len(self._surveys) == self.request.count and not self.failure:
            members = sorted(self._surveys, key=lambda member: member.rank or 0)
            surveys = [self._surveys[member] for member in members]
            self.launch(members, [variables(rank, members, surveys) for rank in range(len(members))])

    def _on_exit(self, exited: Exited) -> None:
        rank = exited.process.tag
        self.exits[rank] = exited
        if exited.finished_with_zero:
            exited.container.release()
        else:
            asked = exited.reason is EndReason.STOPPED
            self.stop(GangFailure(f"Rank {rank} {exited.message}.", exited, final=asked))
