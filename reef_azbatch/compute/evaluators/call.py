"""The driver's handle on a call."""

from __future__ import annotations

import asyncio
import linecache
import math
import pickle
import re
import threading
from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from reef_azbatch.compute.evaluators.light_future import LightFuture
from reef_azbatch.compute.evaluators.messages import Messages
from reef_azbatch.driver.events import Posted
from reef_azbatch.driver.loop.forks import refuse_in_fork
from reef_azbatch.errors import BadInput, RemoteError, RemoteTraceback
from reef_azbatch.protocol import by_value, values
from reef_azbatch.protocol.calls import Body, Kind

if TYPE_CHECKING:
    from reef_azbatch.compute.evaluators.resolver import Resolver
    from reef_azbatch.compute.evaluators.worker import Worker
    from reef_azbatch.compute.snapshots.snapshots import Snapshot
    from reef_azbatch.driver.event_queue import Promise
    from reef_azbatch.driver.file_scan import Scanned

T = TypeVar("T")
# Only a link that is down makes the shim's answer take this long.
RECALL_SECONDS = 5.0
_BARE_FRAME = re.compile(r'^  File "(.+)", line (\d+), in .*\n(?!    )', re.MULTILINE)


@dataclass(frozen=True)
class Needs:
    """What a call asks for beyond an evaluator."""

    cost: float | None = None
    timeout: float = math.inf
    files: Scanned | None = field(default=None, repr=False)


@dataclass(slots=True)
class Work:
    kind: Kind
    snapshot: Snapshot | None
    arguments: Sequence[bytes] = field(repr=False)
    needs: Needs
    context: int = 0
    size: int = field(init=False)  # Of the arguments, in bytes.

    def __post_init__(self) -> None:
        self.size = sum(map(len, self.arguments))


class Owner(Protocol):
    """An Evaluator or an Executor's scheduler. Its lock guards its calls and workers."""

    lock: threading.Condition
    resolver: Resolver

    def workers(self) -> Iterable[Worker]: ...

    def withdraw(self, call: Call[Any]) -> None:
        """Forget a call that was cancelled before it began. Called with the lock held."""


class Call(LightFuture[T]):
    """A future that can also be awaited, and reached while it runs.

    `cancel` works until the call is first in line at an evaluator; after that there is `stop`.
    """

    _worker: Worker | None = None
    _ticket = 0
    _begun = False
    _over = False  # Its outcome is decided, though its future may not show that yet.
    _cancelling = False
    _stop_asked = False
    _suspend_asked = False
    _crashes = 0
    _suspect = False  # It was one of several in a container that was lost, and any of them may be to blame.
    _checkpoint: Body = b""
    _progress: Body = b""
    _outbox: tuple[bytes, ...] = ()
    _inbox: Messages | None = None
    _promise: Promise | None = None
    _in_backlog = False
    _place: Any = None  # The owner's own note of where the call waits.
    _order = 0

    def __init__(self, owner: Owner, work: Work | None) -> None:
        super().__init__()
        self._owner = owner
        self._work = work

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()

    @property
    def progress(self) -> Any:
        """What the call last reported, or None."""
        return by_value.load_reply(self._progress) if self._progress else None

    @property
    def checkpoint(self) -> Any:
        """The state in the call's last checkpoint, or None."""
        return by_value.load_reply(self._checkpoint) if self._checkpoint else None

    def cancel(self) -> bool:
        """True means that the call has not run and never will. For one sent ahead, this asks its node."""
        cancel_all([self])
        return self.cancelled()

    def stop(self) -> None:
        """Cancel the call or, if it has begun, interrupt it so that it fails with `CallStopped`."""
        if not self.cancel():
            self._instruct("_stop_asked")

    def suspend(self) -> None:
        """Ask the call to end at a checkpoint, so that it fails with `CallSuspended` and can be resumed."""
        self._instruct("_suspend_asked")

    def send(self, message: Any) -> None:
        """To the running call. Messages wait for it to begin, and are not sent again if it reruns."""
        refuse_in_fork()
        pickled = values.dump(message)
        with self._owner.lock:
            self._outbox += (pickled,)
            if self._worker:
                self._worker.pass_on(self)

    def receive(self, timeout: float | None = None) -> Any:
        """The next message from the call.

        Raises:
            TimeoutError: None came in time.
            EOFError: The call has ended, and all of its messages have been read.
        """
        refuse_in_fork()
        lock = self._owner.lock
        with lock:
            if not lock.wait_for(lambda: self._inbox or self._over, timeout):
                raise TimeoutError(f"No message came within {timeout:g} s.")
            if not self._inbox:
                raise EOFError("The call has ended.")
            message = self._inbox.take()
        return by_value.load_reply(message)

    def _instruct(self, flag: str) -> None:
        refuse_in_fork()
        with self._owner.lock:
            setattr(self, flag, True)
            if self._worker:
                self._worker.pass_on(self)

    def _again(self, owner: Owner) -> Call[T]:
        if not self.done() or self._work is None:
            raise BadInput("Only a call that was suspended or has failed can be resumed.")
        call: Call[T] = Call(owner, replace(self._work, context=0))
        call._checkpoint = self._checkpoint
        return call

    def _refuse(self, error: BaseException) -> None:
        """Fail a call that its owner never took on."""
        self._begin()
        self._over = True
        self.set_exception(error)

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self.set_running_or_notify_cancel()

    def _withdraw(self) -> None:
        """Give up a call that has not begun and is at no evaluator. Hold the owner's lock."""
        self._over = True
        self._owner.withdraw(self)
        self._work = None
        self._owner.resolver.do(self._show_cancelled)
        self._owner.lock.notify_all()

    def _show_cancelled(self) -> None:
        super().cancel()
        with self._condition:
            if self._state == "CANCELLED":
                self.set_running_or_notify_cancel()  # Which is what wakes `wait` and `as_completed`.


def cancel_all(calls: Collection[Call[Any]]) -> None:
    """Cancel those of one owner's calls that have not begun, with one question to each node."""
    refuse_in_fork()
    owner = next(iter(calls))._owner
    with (lock := owner.lock):
        asked = []
        for call in calls:
            if call._worker and not call._begun:
                call._cancelling = True
                asked.append(call)
            elif not call._begun and not call._over:
                call._withdraw()
        for worker in owner.workers() if asked else ():
            worker.expect_cancels()
        lock.wait_for(lambda: all(call._begun or not call._cancelling for call in asked), RECALL_SECONDS)
        for call in asked:
            call._cancelling = False
    for call in calls:
        if call._over and not call._begun:
            call._show_cancelled()


@dataclass(frozen=True)
class CallEnded(Posted):
    """The call's future is done."""

    call: Call[Any]


@dataclass(frozen=True)
class CallMessage(Posted):
    call: Call[Any]
    pickled: Body = field(repr=False)

    @property
    def message(self) -> Any:
        return by_value.load_reply(self.pickled)


@dataclass(frozen=True)
class CallProgress(Posted):
    """The call has reported; see `call.progress`."""

    call: Call[Any]


def load_error(body: Body) -> BaseException:
    pickled, summary, trace = pickle.loads(body)
    try:
        error: BaseException = by_value.load_reply(pickled)
        assert isinstance(error, BaseException)
    except Exception:
        error = RemoteError(summary)
    cause = RemoteTraceback("\n" + _BARE_FRAME.sub(_add_source, trace).rstrip())
    BaseException.__setattr__(error, "__cause__", cause)  # The class may be frozen.
    return error


def _add_source(frame: re.Match[str]) -> str:
    """The node has no copy of the script or notebook, but the driver does."""
    source = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {source}\n" if source else frame[0]
