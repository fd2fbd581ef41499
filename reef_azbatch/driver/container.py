"""The user's handles on a request and on its containers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from reef_azbatch.core.events import Node
from reef_azbatch.core.inputs import CancelAsked, LaunchAsked, ReleaseAsked
from reef_azbatch.core.sizes import Size
from reef_azbatch.driver import forks
from reef_azbatch.driver.event_stream import EventStream
from reef_azbatch.driver.inbox import Inbox
from reef_azbatch.driver.launch_spec import Command, LaunchOptions, check_environment, check_launch
from reef_azbatch.driver.process import Process
from reef_azbatch.errors import ContainerUnavailable
from reef_azbatch.settings import Settings
from reef_azbatch.units import parse_seconds

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from reef_azbatch.driver.manager import ResourceManager


@dataclass(frozen=True)
class Desk:
    """Where handles hand in their commands."""

    manager: ResourceManager
    settings: Settings
    inbox: Inbox
    stream: EventStream


class Request:
    """One call of `ResourceManager.request`."""

    def __init__(self, ids: Iterable[str], size: Size, tag: Any, desk: Desk) -> None:
        self.tag = tag
        self.containers = tuple(Container(id, self, size, desk) for id in ids)
        self.count = len(self.containers)
        self._inbox = desk.inbox

    def __repr__(self) -> str:
        return f"<Request for {self.count}, tag={self.tag!r}>"

    def cancel(self) -> None:
        """Withdraw the containers that have not been allocated. Each ends with `Released`.

        Those already allocated stay yours, even if you have not yet read their `Allocated`. So a gang
        is withdrawn whole, or not at all.
        """
        for container in self.containers:
            self._inbox.post(CancelAsked(container.id))


class Container:
    """A share of a node, held by the Batch task with the same id. Usable from any thread.

    Attributes:
        id: Final once it is allocated. A gang may go through several tasks for a member before that.
        rank: Its place in its gang, from 0, once it is allocated. Ranks on one node are adjacent.
        peers: The node of each member of its gang, by rank and with its own. Otherwise empty.
    """

    def __init__(self, id: str, request: Request, size: Size, desk: Desk) -> None:
        self.id = id
        self.request = request
        self.cores, self.memory, self.gpus = size.cores, size.memory, size.gpus
        self.rank: int | None = None
        self.peers: tuple[Node, ...] = ()
        self._desk = desk
        self._node: Node | None = None
        self._released = False
        self._launch_numbers = itertools.count(1)

    @property
    def manager(self) -> ResourceManager:
        return self._desk.manager

    def __repr__(self) -> str:
        return f"<Container {self.id}>"

    @property
    def allocated(self) -> bool:
        """Whether it was ever allocated."""
        return self._node is not None

    @property
    def node(self) -> Node:
        """Where it is, or was. Raises ContainerUnavailable unless it was `allocated`."""
        if self._node is None:
            raise ContainerUnavailable(f"Container {self.id} has not been allocated, so it has no node.")
        return self._node

    def launch(self, command: Command, **options: Unpack[LaunchOptions]) -> Process:
        """Start `command`, an argument list, in a new working folder. Returns at once.

        Args:
            files: Files and folders to put in the working folder, or a mapping of destination to source.
                A source may be a Blob URL, or a prefix that ends with '/'; the node fetches it itself.
            env: Environment variables, on top of the job's.
            config: Bytes or text for a file, whose path the process finds in REEF_CONFIG.
            outputs: Patterns for the files to bring back, however the process ends.
            outputs_to: A Blob prefix that the node stores them under instead; see `Exited.outputs_url`.
            output_folder: Their folder's name, under the job's results; by default the process's id.
            timeout: Seconds after which the process is stopped.
            silence_timeout: Seconds without output after which the process is stopped.
            grace: Seconds between SIGTERM and SIGKILL; by default the setting `stop_grace`.
            eviction_signal: Sent to the process when Azure announces its node's eviction.
            on_output: Takes each `Output` instead of the process's handle keeping it. All such
                callbacks share one thread, and a slow one makes processes wait.
            channel: A two-way link to the process, as evaluators use.
            tag: Anything; it comes back as `process.tag`.

        Raises:
            BadInput: An argument is wrong, or a file is missing.
            ContainerUnavailable: The container is not allocated yet, you have released it, or you
                have read its last event.
        """
        forks.refuse_in_fork()
        if self._node is None or self._released:
            why = (
                "has been released"
                if self._released
                else "is not allocated yet. Wait for its Allocated event"
            )
            raise ContainerUnavailable(f"Container {self.id} {why}.")
        desk = self._desk
        spec = check_launch(command, options, desk.settings)
        if self.peers:
            spec = replace(spec, env=check_environment(self._gang_variables()) | spec.env)
        process = Process(
            f"{self.id}-p{next(self._launch_numbers)}", self, spec, desk.inbox, desk.settings.max_output
        )
        desk.stream.admit(process)
        desk.inbox.post(LaunchAsked(self.id, process))
        return process

    def release(self, grace: float | str | None = None) -> None:
        """Stop the container's processes, collect their outputs, and give it back. Returns at once.

        Releasing twice, or after a loss, is harmless. Before allocation it withdraws the container,
        and with it the rest of its gang.
        """
        seconds = (
            self._desk.settings.stop_grace if grace is None else parse_seconds(grace, "grace", zero=True)
        )
        self._released = True
        self._desk.inbox.post(ReleaseAsked(self.id, seconds))

    def _enrol(self, task_id: str, rank: int, peers: tuple[Node, ...]) -> None:
        self.id, self.rank, self.peers = task_id, rank, peers

    def _gang_variables(self) -> dict[str, str]:
        neighbours = [rank for rank, node in enumerate(self.peers) if node.id == self.node.id]
        return {
            "REEF_RANK": str(self.rank),
            "REEF_SIZE": str(len(self.peers)),
            "REEF_LOCAL_RANK": str((self.rank or 0) - neighbours[0]),
            "REEF_LOCAL_SIZE": str(len(neighbours)),
            "REEF_PEERS": ",".join(node.address for node in self.peers),
        }
