"""The events, as the user's threads see them.

A driver that handles `Allocated` may launch while that container's last event is already queued.
That is no mistake of the driver's, so the launch is accepted, and accounted for before or in that event.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from reef_azbatch.core.events import (
    Allocated,
    AllocationFailed,
    Cause,
    Event,
    Exited,
    FinalEvent,
    LaunchFailed,
    Lost,
    Posted,
)
from reef_azbatch.core.processes import released_first
from reef_azbatch.driver.monitor import Feed, Monitor, Nothing
from reef_azbatch.errors import (
    BadInput,
    ContainerLost,
    ContainerUnavailable,
    DriverStalled,
    JobEnded,
    ReefError,
)

if TYPE_CHECKING:
    from reef_azbatch.driver.container import Container
    from reef_azbatch.driver.process import Process


@dataclass
class _Account:
    """A container whose last event has not been read."""

    container: Container
    open_processes: dict[str, Process] = field(default_factory=dict)
    last_event: FinalEvent | None = None


class Promise:
    """An event that is still to come. Until it has, or is cancelled, the manager is not idle."""

    def __init__(self, stream: EventStream) -> None:
        self._stream = stream

    def post(self, event: Posted, *, last: bool = True) -> None:
        if not isinstance(event, Posted):
            raise BadInput(f"An event of your own must be a subclass of Posted, not {type(event).__name__}.")
        self._stream.settle_promise(self, event, last=last)

    def cancel(self) -> None:
        """Harmless once the event has been posted."""
        self._stream.settle_promise(self, None, last=True)


class EventStream:
    def __init__(self) -> None:
        self._monitor = Monitor()
        self._reading = threading.Lock()
        self._queue: deque[Event] = deque()
        self._accounts: dict[Container, _Account] = {}
        self._promises: set[Promise] = set()
        self._refusal: JobEnded | None = None
        self._unreported: JobEnded | None = None
        self._closed = False
        self._ended = False

    def expect(self, containers: Iterable[Container]) -> None:
        with self._monitor.lock:
            if self._refusal:
                raise self._refusal.with_traceback(None)
            self._accounts.update((container, _Account(container)) for container in containers)

    def admit(self, process: Process) -> None:
        container = process.container
        with self._monitor.lock:
            account = self._accounts.get(container)
            if account is None or self._closed:
                raise ContainerUnavailable(f"Container {container.id} has ended. Request another.")
            account.open_processes[process.id] = process
            if account.last_event:
                process._end(_fate(process, account.last_event))

    def promise(self) -> Promise:
        with self._monitor.lock:
            self._promises.add(promise := Promise(self))
        return promise

    def settle_promise(self, promise: Promise, event: Posted | None, *, last: bool) -> None:
        with self._monitor.lock:
            if promise in self._promises:
                self._queue.extend([event] if event else [])
                if last:
                    self._promises.remove(promise)
                self._monitor.notify()

    def refuse_requests(self, error: JobEnded) -> None:
        """The job is ending by itself."""
        with self._monitor.lock:
            self._refusal = self._unreported = error

    def close(self) -> None:
        """The user is ending the job."""
        with self._monitor.lock:
            self._closed = True
            self._refusal = self._refusal or JobEnded("The ResourceManager is closed. Make a new one.")

    def put(self, event: Event) -> None:
        with self._monitor.lock:
            if isinstance(event, Allocated):
                event.container._node = event.node
            elif isinstance(event, Exited | LaunchFailed):
                del self._accounts[event.container].open_processes[event.process.id]
                event.process._end(event if isinstance(event, Exited) else event.error)
            elif isinstance(event, FinalEvent):
                account = self._accounts[event.container]
                account.last_event = event
                for process in account.open_processes.values():
                    process._end(_fate(process, event))
            self._queue.append(event)
            self._monitor.notify()

    def end(self) -> None:
        """Nothing more will be put. Whatever is still open, such as a request made just now, ends here."""
        with self._monitor.lock:
            error = self._refusal = self._refusal or JobEnded("The job has ended.")
            for account in self._accounts.values():
                if account.last_event is None:
                    container = account.container
                    self.put(
                        Lost(container, Cause.ABANDONED, str(error))
                        if container.allocated
                        else AllocationFailed(container, error)
                    )
            self._ended = True
            self._monitor.notify()

    def read(self, *, until_idle: bool, timeout: float) -> Feed[Event]:
        return Feed(self._monitor, partial(self._take, until_idle), timeout, self._turn)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._reading.acquire(blocking=False):
            raise ReefError("Another thread or task is reading this manager's events. Keep to one reader.")
        try:
            yield
        finally:
            self._reading.release()

    def _take(self, until_idle: bool) -> Event | Nothing:
        if self._queue:
            return self._settle(self._queue.popleft())
        if self._accounts or (not self._ended and (self._promises or not until_idle)):
            return Nothing.YET
        error, self._unreported = self._unreported, None
        # A job ended from outside is told in full by its containers' last events, if the loop ends with them.
        if error and (not until_idle or isinstance(error, DriverStalled) or error.__cause__):
            raise error.with_traceback(None)
        return Nothing.MORE

    def _settle(self, event: Event) -> Event:
        if not isinstance(event, FinalEvent):
            return event
        late = self._accounts[event.container].open_processes
        if late and not isinstance(event, Lost):
            self._queue.appendleft(event)
            process = late.pop(next(iter(late)))
            return LaunchFailed(event.container, process, released_first(event.container.id, process.id))
        del self._accounts[event.container]
        return replace(event, processes=tuple(late.values())) if isinstance(event, Lost) else event


def _fate(process: Process, last_event: FinalEvent) -> ReefError:
    if isinstance(last_event, Lost):
        error = ContainerLost(
            f"Process {process.id} was lost ({last_event.cause.value}). {last_event.message}"
        )
        error.by_platform = last_event.cause.by_platform
        return error
    return released_first(last_event.container.id, process.id)
