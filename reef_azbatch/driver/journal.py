"""Turns what happens in a job into the records of its journal, and hands them over once a second.

All of this runs on the driver's loop, so it only builds small dicts; `JournalFile` does the rest.
"""

import asyncio
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec

from reef_azbatch.cloud.jobs import JobIdentity
from reef_azbatch.cloud.placement import Placement
from reef_azbatch.core import events, inputs
from reef_azbatch.core.machine import Machine
from reef_azbatch.core.views import NodeState, NodeView, TaskState
from reef_azbatch.driver.background import Background
from reef_azbatch.driver.container import Container
from reef_azbatch.driver.journal_file import JournalFile
from reef_azbatch.driver.journal_format import FORMAT, MARK, Record, journal_folder
from reef_azbatch.driver.journal_meter import Gauge, Meter
from reef_azbatch.driver.journal_privacy import Censor, program_name, without_arguments
from reef_azbatch.driver.process import Process
from reef_azbatch.driver.stager import JobFiles
from reef_azbatch.errors import LaunchCancelled
from reef_azbatch.protocol.contract import MATCHED_NOTHING
from reef_azbatch.settings import Settings

FLUSH_SECONDS = 1.0
CLOSE_SECONDS = 5.0
# Records of these kinds stop at these numbers. The totals go on, and say how many were left out.
MOST_RECORDS = {"started": 10_000, "exited": 10_000, "failed": 1000, "waiting": 500}
# Half of the room for failures is saved for kinds that are still rare.
RARE = 5

P = ParamSpec("P")


def _harmless(method: Callable[Concatenate["Journal", P], None]) -> Callable[Concatenate["Journal", P], None]:
    """A fault here must not end the job."""

    @functools.wraps(method)
    def guarded(self: "Journal", /, *arguments: P.args, **options: P.kwargs) -> None:
        try:
            method(self, *arguments, **options)
        except Exception as error:
            if self._file:
                self._file.give_up(repr(error))

    return guarded


class Journal:
    """When switched off it still reads the meters, which would otherwise fill up, but has no file."""

    def __init__(
        self,
        settings: Settings,
        identity: JobIdentity,
        placement: Placement,
        job_files: JobFiles,
        machine: Machine,
        background: Background,
    ) -> None:
        self._settings = settings
        self._job_id = identity.id
        self._placement = placement
        self._state = machine.state
        self._background = background
        self._censor = Censor(settings, job_files.env)
        self._file: JournalFile | None = None
        self._origin = self._read_at = time.time()
        self._records: list[Record] = []
        self._totals: Counter[str] = Counter()
        self._seen: Counter[str] = Counter()
        self._omitted: Counter[str] = Counter()
        self._failure_kinds: Counter[tuple[str, str]] = Counter()
        self._gauges: dict[str, Gauge] = {}
        self._changing: set[str] = set()
        self._not_seen_running: set[str] = set()
        self._requested_as: dict[Container, str] = {}  # A gang's member may come under another id.
        self._nodes: dict[str, bool] = {}  # Those that bill, in the job's own pool, and whether each is spot.
        self._head: str | None = None

    @_harmless
    def open(self) -> None:
        self._ticking = self._background.spawn(self._tick())
        settings, placement = self._settings, self._placement
        if settings.journal:
            self._file = JournalFile(lambda: journal_folder(settings), self._job_id)
        self._add(
            "opened",
            journal=MARK,
            format=FORMAT,
            job=self._job_id,
            time=round(self._origin, 3),
            program=program_name(sys.argv[0] if sys.argv else ""),
            emulated=settings.on_loopback,
            pool=settings.pool_id or settings.pool_name,
            owned=placement.owned,
            vm_size=placement.shape.vm_size,
            slots=placement.shape.slots_per_node,
            head=placement.head and placement.head.value,
        )
        self._flush()

    async def close(self) -> None:
        self._ticking.cancel()
        self._flush()
        if file := self._file:
            failure = self._state.failure
            self._add("ended", error=failure and self._censor(str(failure)))
            file.write(self._records)
            file.close()
            # Not `to_thread`, which is refused while the interpreter exits.
            deadline = time.monotonic() + CLOSE_SECONDS
            while file.thread.is_alive() and time.monotonic() < deadline:
                await asyncio.sleep(0.002)
            if file.thread.is_alive():
                file.give_up("the disk does not keep up")

    @_harmless
    def note_input(self, happened: inputs.Input) -> None:
        if isinstance(happened, inputs.Requested):
            ids, share = [container.id for container in happened.containers], happened.share
            self._not_seen_running.update(ids)
            self._requested_as.update(zip(happened.containers, ids, strict=True))
            self._add("requested", containers=ids, cores=share.size.cores, slots=share.slots)
        elif isinstance(happened, inputs.Polled):
            for task in happened.tasks:
                if task.state is TaskState.RUNNING and task.id in self._not_seen_running:
                    self._not_seen_running.remove(task.id)
                    # A poll is late by seconds, so Batch's own time is the better one.
                    self._add("starting", container=task.id, since=round(task.changed_at - self._origin, 3))

    @_harmless
    def note_nodes(self, nodes: Iterable[NodeView]) -> None:
        """Take a full list of the pool's nodes."""
        gone = (NodeState.PREEMPTED, NodeState.GONE)
        up = {node.id: node.spot for node in nodes if node.state not in gone}
        self._change_nodes(up, self._nodes.keys() - up.keys())

    @_harmless
    def note(self, event: events.Event) -> None:
        if isinstance(event, events.Allocated | events.FinalEvent):
            self._note_id(event.container)
        match event:
            case events.Started(container, process):
                self._totals["processes"] += 1
                self._gauges[container.id].start(process.id, _meter_of(process))
                self._changing.add(container.id)
                name = program_name(process.command[0])
                self._add("started", container=container.id, process=process.id, program=name)
            case events.Exited():
                self._note_exit(event)
            case events.LaunchFailed(_, process, error) if not isinstance(error, LaunchCancelled):
                self._totals["failures"] += 1
                name, text = without_arguments(process.command[0], str(error))
                self._note_failure(process, "could not be started", text, name)
            case events.Allocated(container, node):
                self._gauges[container.id] = Gauge()
                self._change_nodes({node.id: node.spot}, ())
                self._add("allocated", container=container.id, node=node.id, spot=node.spot)
            case events.Waiting(count, reason, message):
                text = self._censor(message)
                self._add(
                    "waiting", count=count, reason=reason.value, trouble=reason.is_trouble, message=text
                )
            case events.EvictionNotice(container, seconds):
                self._add("eviction_notice", container=container.id, seconds=round(seconds, 3))
            case events.Released(container, idle):
                self._note_last("released", container.id, idle=idle)
            case events.AllocationFailed(container, error):
                self._note_last("allocation_failed", container.id, message=self._explain(str(error)))
            case events.Lost(container, cause, message):
                self._note_last("lost", container.id, cause=cause.value, message=self._explain(message))
                if cause is events.Cause.PREEMPTED and container.allocated:
                    self._change_nodes({}, [container.node.id])

    @_harmless
    def note_lost_outputs(self, exited: events.Exited) -> None:
        errors = list(exited.output_errors)
        if not exited._finished_with_zero:
            # It never got to write them. Else one bad rank would make a failure of each stopped peer.
            errors = [error for error in errors if not error.endswith(MATCHED_NOTHING)]
        if not errors:
            return
        if not _ended_badly(exited):  # Else it has been counted.
            self._totals["failures"] += 1
        self._note_failure(exited.process, "had outputs that did not arrive", "\n".join(errors))

    def _note_id(self, container: Container) -> None:
        if (was := self._requested_as.pop(container, container.id)) != container.id:
            self._not_seen_running.discard(was)
            self._add("renamed", container=container.id, was=was)

    def _note_exit(self, exited: events.Exited) -> None:
        process, meter = exited.process, _meter_of(exited.process)
        # An evaluator that ends under a call has failed, whatever its code.
        in_call = meter is not None and meter.busy
        self._end_process(exited.container.id, process.id)
        self._add(
            "exited",
            container=exited.container.id,
            process=process.id,
            code=exited.exit_code,
            reason=exited.reason.value,
        )
        if _ended_badly(exited, in_call=in_call):
            self._totals["failures"] += 1
            what = f"{exited.message} during a call" if in_call else exited.message
            self._note_failure(process, what, exited.stderr_tail)

    def _note_failure(self, process: Process, what: str, detail: str, name: str | None = None) -> None:
        if _meter_of(process):
            name = "evaluator"
        elif name is None:
            name = program_name(process.command[0])
        kept, most = self._seen["failed"], MOST_RECORDS["failed"]
        if kept >= most or (kept >= most // 2 and self._failure_kinds[name, what] >= RARE):
            self._omitted["failed"] += 1
            return
        self._failure_kinds[name, what] += 1
        self._add(
            "failed",
            container=process.container.id,
            process=process.id,
            program=name,
            message=self._censor(what, process),
            detail=self._censor(detail, process),
        )

    def _explain(self, message: str) -> str:
        """Thousands of containers may end with the same long message."""
        self._seen["explained"] += 1
        text = self._censor(message)
        return (
            text
            if self._seen["explained"] <= MOST_RECORDS["failed"] or len(text) <= 120
            else text[:120] + " [...]"
        )

    def _end_process(self, container_id: str, process_id: str) -> None:
        gauge = self._gauges[container_id]
        if meter := gauge.evaluators.get(process_id):
            self._totals.update(calls=meter.calls, raised=meter.raised)
        gauge.end(process_id)
        self._changing.add(container_id)

    def _note_last(self, kind: str, container_id: str, **fields: Any) -> None:
        self._not_seen_running.discard(container_id)
        if gauge := self._gauges.get(container_id):
            for process_id in (*gauge.processes, *gauge.evaluators):
                self._end_process(container_id, process_id)
            self._read_gauges([container_id], time.time())
            self._changing.discard(container_id)
            del self._gauges[container_id]
        self._add(kind, container=container_id, **fields)

    def _change_nodes(self, up: dict[str, bool], down: Iterable[str]) -> None:
        up = {id: spot for id, spot in up.items() if id not in self._nodes}
        down = sorted(id for id in down if id in self._nodes)
        if self._placement.owned and (up or down):
            self._nodes.update(up)
            for id in down:
                del self._nodes[id]
            self._add("nodes", up=up, down=down)

    def _add(self, kind: str, **fields: Any) -> None:
        if most := MOST_RECORDS.get(kind):
            if self._seen[kind] >= most:
                self._omitted[kind] += 1
                return
            self._seen[kind] += 1
        self._records.append({"t": round(time.time() - self._origin, 3), "event": kind, **fields})

    def _read_gauges(self, ids: Iterable[str], now: float) -> None:
        steps = {id: read for id in ids if (read := self._gauges[id].read(self._read_at, now, self._origin))}
        if steps:
            self._add("load", steps=steps)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            self._flush()

    @_harmless
    def _flush(self) -> None:
        now = time.time()
        self._read_gauges(self._changing, now)
        self._read_at = now
        self._changing = {id for id in self._changing if self._gauges[id].can_change}
        if self._state.head_node not in (None, self._head):
            self._head = self._state.head_node
            self._add("head", node=self._head)
        totals = self._totals.copy()
        for id in self._changing:
            for meter in self._gauges[id].evaluators.values():
                totals["calls"] += meter.calls
                totals["raised"] += meter.raised
        # Even if nothing has changed, since after a crash it tells how long the driver lived.
        self._add("totals", **totals, omitted=dict(self._omitted))
        records, self._records = self._records, []
        if self._file:
            self._file.write(records)


def _ended_badly(exited: events.Exited, *, in_call: bool = False) -> bool:
    return (in_call or not exited._finished_with_zero) and exited.reason is not events.EndReason.STOPPED


def _meter_of(process: Process) -> Meter | None:
    channel = process._spec.channel
    return getattr(channel.listener, "meter", None) if channel else None
