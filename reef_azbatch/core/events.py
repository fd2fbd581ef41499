"""What a driver hears. A container's last event is exactly one of Released, Lost, AllocationFailed."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reef_azbatch.errors import LaunchError, ReefError

if TYPE_CHECKING:
    # The core only carries these, and reads their `id`.
    from reef_azbatch.driver.container import Container
    from reef_azbatch.driver.process import Process


class Cause(Enum):
    """Why a container was lost."""

    PREEMPTED = "preempted"  # Azure took the spot node back.
    NODE_LOST = "node lost"  # The node was rebooted, removed or became unusable.
    REQUEUED = "requeued"  # Batch ran or queued the task again, and did not say why.
    UNREACHABLE = "unreachable"  # The task still runs, but its shim is silent.
    SHIM_DIED = "shim died"  # Something on the node ended the shim.
    TERMINATED = "terminated"  # Someone terminated or deleted the task.
    JOB_ENDED = "job ended"  # Someone ended the job, or its lease ran out.
    DRIVER_STALLED = "driver stalled"  # The driver was paused past the orphan timeout or the lease.
    ABANDONED = "abandoned"  # The driver stopped waiting for an orderly release.

    @property
    def by_platform(self) -> bool:
        """Whether Azure or the network did it, so that the same work may well succeed elsewhere."""
        return self in (Cause.PREEMPTED, Cause.NODE_LOST, Cause.REQUEUED, Cause.UNREACHABLE)


class WaitReason(Enum):
    """Why requested containers have not come yet."""

    SCHEDULING = "scheduling"
    NODES_STARTING = "nodes starting"
    POOL_FULL = "pool full"
    POOL_EMPTY = "pool empty"
    POOL_TOO_SMALL = "pool too small"
    GANG_QUEUED = "gang queued"
    GANG_GAVE_WAY = "gang gave way"
    QUOTA = "quota"
    RESIZE_ERROR = "resize error"
    NODES_UNUSABLE = "nodes unusable"
    NODES_PREEMPTED = "nodes preempted"
    START_TASK_FAILED = "start task failed"
    PREPARATION_FAILED = "preparation failed"
    SHIM_NOT_CONNECTED = "shim not connected"
    GATEWAY_UNREACHABLE = "gateway unreachable"
    JOB_DISABLED = "job disabled"
    SERVICE_TROUBLE = "service trouble"

    @property
    def is_trouble(self) -> bool:
        """Whether something has gone wrong, rather than Batch taking its usual time."""
        return self not in (
            WaitReason.SCHEDULING,
            WaitReason.NODES_STARTING,
            WaitReason.POOL_FULL,
            WaitReason.GANG_QUEUED,
            WaitReason.GANG_GAVE_WAY,
        )


class EndReason(Enum):
    """What ended a process."""

    FINISHED = "finished"  # It exited, or died of a signal that the library did not choose to send.
    STOPPED = "stopped"
    TIME_LIMIT = "time limit"
    SILENCE_LIMIT = "silence limit"
    OUT_OF_MEMORY = "out of memory"
    DISK_FULL = "disk full"


@dataclass(frozen=True)
class Node:
    id: str
    address: str  # Private to the pool's network.
    vm_size: str
    cores: int
    memory: int
    gpus: int
    spot: bool


@dataclass(frozen=True)
class Allocated:
    """The container is ready for launches."""

    container: Container
    node: Node


@dataclass(frozen=True)
class Started:
    container: Container
    process: Process
    pid: int


@dataclass(frozen=True)
class Exited:
    """The process and all it started are gone, and its output has been delivered."""

    container: Container
    process: Process
    exit_code: int  # After a signal, minus its number.
    signal: str | None = None  # Such as "SIGKILL".
    run_time: float = 0.0
    peak_memory: int | None = None  # Of the whole process tree; None if unknown.
    stderr_tail: str = ""
    reason: EndReason = EndReason.FINISHED
    detail: str = ""  # The evidence for the reason.
    outputs: Path | None = None  # The folder with the declared outputs, if any came back.
    output_errors: tuple[str, ...] = ()
    outputs_url: str | None = None  # With `outputs_to`, the process's own prefix there, without any SAS.

    @property
    def ok(self) -> bool:
        """Whether it finished by itself with code 0, and everything that it produced arrived."""
        return self._finished_with_zero and not self.output_errors

    @property
    def _finished_with_zero(self) -> bool:
        return self.exit_code == 0 and self.reason is EndReason.FINISHED

    @property
    def message(self) -> str:
        """How it ended, as a phrase: "exited with code 3"."""
        ending = f"was killed by {self.signal}" if self.signal else f"exited with code {self.exit_code}"
        if self.reason is EndReason.FINISHED:
            return ending
        return f"{ending} ({self.reason.value}{': ' if self.detail else ''}{self.detail.rstrip('.')})"


@dataclass(frozen=True)
class LaunchFailed:
    """The process never started. The container is still usable."""

    container: Container
    process: Process
    error: LaunchError


@dataclass(frozen=True)
class EvictionNotice:
    """Azure is about to take the container's spot node back."""

    container: Container
    seconds_left: float


@dataclass(frozen=True)
class Waiting:
    """`count` containers are outstanding. Each reason is told once while it lasts."""

    count: int
    reason: WaitReason
    message: str


@dataclass(frozen=True)
class Released:
    """The container was given back, or cancelled before it came."""

    container: Container
    idle: bool = False  # Whether the idle timeout did it.


@dataclass(frozen=True)
class Lost:
    container: Container
    cause: Cause
    message: str
    processes: tuple[Process, ...] = ()  # Those that were launched and have had no last event.


@dataclass(frozen=True)
class AllocationFailed:
    container: Container
    error: ReefError


@dataclass(frozen=True)
class Posted:
    """The base of events that come from the driver's own side rather than from a container."""


@dataclass(frozen=True)
class TimerFired(Posted):
    tag: Any


FinalEvent = Released | Lost | AllocationFailed
Event = Allocated | Started | Exited | LaunchFailed | EvictionNotice | Waiting | Posted | FinalEvent
