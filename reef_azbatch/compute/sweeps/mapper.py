"""Runs a command for each missing item, one at a time in each container of a fleet."""

import contextlib
import errno
import glob
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Protocol

from reef_azbatch.compute.fleet import Fleet
from reef_azbatch.compute.sweeps.items import Item, place_of
from reef_azbatch.compute.sweeps.ledger import Shelf
from reef_azbatch.compute.sweeps.plan import Plan
from reef_azbatch.compute.sweeps.recorder import Outcome, Recorder, Try
from reef_azbatch.compute.sweeps.template import MARK, fill
from reef_azbatch.core.notices import Cause, EndReason
from reef_azbatch.driver.container import Container
from reef_azbatch.driver.events import (
    Allocated,
    AllocationFailed,
    Event,
    EvictionNotice,
    Exited,
    LaunchFailed,
    Lost,
    Released,
    Started,
    Waiting,
)
from reef_azbatch.driver.manager import ResourceManager
from reef_azbatch.driver.process import Process
from reef_azbatch.errors import (
    BadInput,
    ContainerUnavailable,
    JobEnded,
    LaunchCancelled,
    LaunchError,
    ReefError,
)
from reef_azbatch.units import counted

TICK_SECONDS = 0.1
# So many launches in a row that fail in the same words are not their items' fault.
SAME_LAUNCH_ERRORS = 5
# Unless the items have so many characters that they may be past Linux's limit for one argument.
LONG_ITEM = 30_000
_NOT_COLLECTED = re.compile(r"The outputs were not collected \(\[Errno (\d+)\]")
# Others, such as a name that is too long, are about one item's files.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EACCES)


class Watcher(Protocol):
    def say(self, message: str) -> None: ...

    def tick(self, running: int) -> None:
        """Called often. It may raise, to stop the sweep."""


class Mapper:
    def __init__(
        self,
        manager: ResourceManager,
        plan: Plan,
        items: Iterable[Item],
        recorder: Recorder,
        watcher: Watcher,
        source_of: Callable[[Item], Path] = lambda item: Path(item.text),
    ) -> None:
        assert plan.command
        self._manager = manager
        self._plan = plan
        self._command = plan.command
        self._recorder = recorder
        self._watcher = watcher
        self._source_of = source_of
        self._fresh = (item for item in items if recorder.ledger.is_missing(item.number))
        self._again: deque[Item] = deque()
        self._unsettled = recorder.ledger.missing
        self._running: dict[Process, Try] = {}
        self._idle: list[Container] = []
        self._doomed: set[Container] = set()
        self._failures: Counter[int] = Counter()
        self._pardoned: set[int] = set()
        self._launch_errors: Counter[str] = Counter()
        self._ending: str | None = None  # Why the job is over.

    def run(self, containers: int) -> None:
        """Returns when each item has succeeded or been given up. Any way out closes the manager.

        Raises:
            ReefError: The job was ended, no container can be had, or the command cannot be started.
        """
        try:
            # A container that goes with its item is replaced by `_resize`: the item takes any blame, so
            # that a few bad items cannot make the fleet give up.
            fleet = Fleet(self._manager, 0, **self._plan.size, replace=lambda lost: not lost.processes)
            events = fleet.events(timeout=TICK_SECONDS)
            while self._unsettled:
                self._resize(fleet, min(containers, self._unsettled))
                self._recorder.settle()
                self._watcher.tick(len(self._running))
                with contextlib.suppress(TimeoutError):
                    if (event := next(events, None)) is None:
                        raise JobEnded(self._ending or "The job has ended.")
                    self._handle(event)
                    self._feed(fleet)
            self._recorder.settle(leave=0)
        finally:
            self._stop()

    def _stop(self) -> None:
        if any(run.started for run in self._running.values()):
            self._watcher.say("Stopping. Press Ctrl-C again not to wait for the items that are running.")
        self._ending = self._ending or "The sweep was stopped."
        self._manager.close()
        with contextlib.suppress(ReefError):
            for event in self._manager.events():
                if isinstance(event, Exited | Lost):
                    self._handle(event)

    def _resize(self, fleet: Fleet, size: int) -> None:
        if fleet.size != size and not self._ending:
            try:
                fleet.scale(size)
            except JobEnded as error:  # What had finished by then is still to be read.
                self._ending = str(error)

    def _feed(self, fleet: Fleet) -> None:
        while self._idle and not self._ending:
            item = self._again.popleft() if self._again else next(self._fresh, None)
            container = self._idle.pop()
            if item is None:
                fleet.release(container)
                continue
            run = self._recorder.begin(item, "stdout", "stderr")
            try:
                process = self._launch(container, run)
            except ContainerUnavailable:  # The fleet has given it back.
                self._again.appendleft(item)
            except BadInput as error:
                self._idle.append(container)
                self._not_started(run, str(error))
            else:
                self._running[process] = run

    def _launch(self, container: Container, run: Try) -> Process:
        plan, item = self._plan, run.item
        value = place_of(item.text) if plan.each else item.text
        # A file's name must not be taken for an option.
        argument = f"./{value}" if plan.each and value.startswith("-") else value
        return container.launch(
            fill(self._command, argument),
            files={value: self._source_of(item)} if plan.each else (),
            env={"REEF_ITEM": argument, "REEF_ITEM_NUMBER": str(item.number)},
            outputs=[pattern.replace(MARK, glob.escape(value)) for pattern in plan.outputs],
            outputs_to=plan.outputs_to,
            output_folder=f"item-{item.number}.{run.attempt}" if plan.outputs_to else None,
            timeout=plan.timeout,
            on_output=run.write,
        )

    def _handle(self, event: Event) -> None:
        match event:
            case Allocated(container=container):
                self._idle.append(container)
            case Started(process=process):
                self._running[process].started = True
                self._launch_errors.clear()
            case Exited(process=process) if process in self._running:
                self._on_exit(self._running.pop(process), event)
            case LaunchFailed(container=container, process=process, error=error):
                self._idle.append(container)
                run = self._running.pop(process)
                if isinstance(error, LaunchCancelled):
                    self._again.append(run.item)
                else:
                    self._not_started(run, str(error))
            case Lost():
                self._on_loss(event)
            case Released(container=container):
                self._forget(container)
            case EvictionNotice(container=container):
                self._doomed.add(container)
            case AllocationFailed(error=JobEnded() as error):
                self._ending = str(error)
            case Waiting(count=count, message=message):
                self._watcher.say(f"Waiting for {counted(count, 'container')}. {message}")

    def _forget(self, container: Container) -> None:
        self._doomed.discard(container)
        if container in self._idle:
            self._idle.remove(container)

    def _on_exit(self, run: Try, exited: Exited) -> None:
        if error := _disk_error(exited):
            run.spoil(error)
        outcome = _outcome(run, exited.process)(
            ok=exited.ok,
            message=" ".join([f"It {exited.message}.", *exited.output_errors]),
            exit_code=exited.exit_code,
            signal=exited.signal,
            run_time=exited.run_time,
            peak_memory=exited.peak_memory,
            outputs_url=exited.outputs_url,
        )
        # A node that is being taken back may signal its processes before its shim falls silent.
        evicted = exited.container in self._doomed and exited.signal and exited.reason is EndReason.FINISHED
        if evicted:
            exited.container.release()
        else:
            self._idle.append(exited.container)
        blamed = not evicted and exited.reason is not EndReason.STOPPED
        self._finish(run, outcome, blamed=blamed, files=exited.outputs)

    def _on_loss(self, lost: Lost) -> None:
        self._forget(lost.container)
        if lost.cause in (Cause.JOB_ENDED, Cause.DRIVER_STALLED):
            self._ending = lost.message
        for process in lost.processes:
            if (run := self._running.pop(process, None)) is None:
                continue
            number, blamed = run.item.number, False
            if run.started and not lost.cause.by_platform and not self._ending:
                # Once may be chance. An item that keeps killing its container must come to an end.
                blamed = number in self._pardoned
                self._pardoned.add(number)
            if not blamed and not self._ending:
                self._watcher.say(f"Item {number} will run again. {lost.message}")
            outcome = _outcome(run, process)(ok=False, message=f"Its container was lost. {lost.message}")
            self._finish(run, outcome, blamed=blamed)

    def _not_started(self, run: Try, message: str) -> None:
        program = self._command[0]
        if not self._failures[run.item.number] and len(run.item.text) < LONG_ITEM:
            self._launch_errors[message] += 1
        hopeless = MARK not in program and repr(program) in message
        if hopeless or self._launch_errors[message] >= SAME_LAUNCH_ERRORS:
            raise LaunchError(message)
        self._finish(run, _outcome(run, None)(ok=False, message=message), blamed=True)

    def _finish(self, run: Try, outcome: Outcome, *, blamed: bool, files: Path | None = None) -> None:
        number = run.item.number
        self._failures[number] += blamed
        if outcome.ok or self._failures[number] > self._plan.retries:
            shelf = Shelf.DONE if outcome.ok else Shelf.FAILED
            self._unsettled -= 1
            del self._failures[number]
            self._pardoned.discard(number)
        else:
            shelf = Shelf.TRIES
            self._again.append(run.item)
        self._recorder.finish(run, shelf, outcome, files)


def _disk_error(exited: Exited) -> OSError | None:
    """Why this machine's disk could not take the outputs, which the event tells only in words."""
    for message in exited.output_errors:
        if (match := _NOT_COLLECTED.match(message)) and (number := int(match[1])) in _DISK_ERRORS:
            return OSError(number, os.strerror(number))
    return None


def _outcome(run: Try, process: Process | None) -> Callable[..., Outcome]:
    return partial(
        Outcome,
        number=run.item.number,
        item=run.item.text,
        attempt=run.attempt,
        process=process.id if process else None,
        node=process.container.node.id if process else None,
    )


def container_count(manager: ResourceManager, plan: Plan) -> int:
    """By default what an existing pool holds, and otherwise one."""
    return plan.containers or (manager.settings.pool_id and manager.capacity(**plan.size)) or 1
