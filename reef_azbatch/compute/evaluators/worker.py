"""One evaluator process, as the driver sees it: the calls that it has been sent, in order.

The first call in line is running, or is about to. The rest were sent ahead, and can be recalled.
All of this is guarded by the owner's lock.
"""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from reef_azbatch.compute.evaluators.call import Call, CallMessage, CallProgress, Owner, load_error
from reef_azbatch.compute.evaluators.messages import Messages
from reef_azbatch.compute.evaluators.printer import Printer
from reef_azbatch.compute.snapshots.deliveries import Deliveries
from reef_azbatch.core.notices import EndReason
from reef_azbatch.driver.container import Container
from reef_azbatch.driver.events import Exited
from reef_azbatch.driver.launch_spec import LaunchOptions
from reef_azbatch.driver.link.channel import Channel
from reef_azbatch.errors import (
    CallStopped,
    CallSuspended,
    ContextUnavailable,
    EvaluatorDied,
    PythonMismatch,
    ReefError,
)
from reef_azbatch.journal.meter import Meter
from reef_azbatch.protocol.calls import EXIT_PYTHON_MISMATCH, WORK, Body, Decoder, Kind, header
from reef_azbatch.protocol.contract import CHANNEL_CHUNK_BYTES

# After a cancel that had to ask a node, nothing is sent ahead for this long.
CANCELLING_SECONDS = 1.0
OVERRUN_SECONDS = 5.0
_RESULT = int(Kind.RESULT)  # An enum's members are slow to look up.
COMMAND = ("python", "-m", "reef_azbatch.node.evaluator", "{}.{}".format(*sys.version_info))


@dataclass(frozen=True)
class Ending:
    outcome: Exited | ReefError
    running: Call[Any] | None  # The only call that can be to blame.
    waiting: list[Call[Any]]
    close_error: BaseException | None
    guessed: bool  # The shim could not say which was running, so it may have been one of those waiting.

    @property
    def was_stopped(self) -> bool:
        return isinstance(self.outcome, Exited) and self.outcome.reason is EndReason.STOPPED

    def error(self, prefix: str = "") -> EvaluatorDied:
        if not isinstance(self.outcome, Exited):
            error = EvaluatorDied(f"{prefix}{self.outcome}")
            error.__cause__ = self.outcome
            return error
        tail = self.outcome.stderr_tail.strip()
        if self.outcome.exit_code == EXIT_PYTHON_MISMATCH and self.running is None:
            return PythonMismatch(tail)
        said = f" The end of its stderr:\n{tail}" if tail else ""
        return EvaluatorDied(f"{prefix}Evaluator {self.outcome.process.id} {self.outcome.message}.{said}")


class WorkerOwner(Owner, Protocol):
    """These are called with the lock held."""

    def on_room(self, worker: Worker) -> None:
        """The worker has become ready, or has fewer calls than it had."""

    def on_settled(self, call: Call[Any], worker: Worker, kind: int) -> None: ...

    def on_returned(self, calls: list[Call[Any]]) -> None:
        """These calls are to run again, or elsewhere."""

    def on_ended(self, worker: Worker, ending: Ending) -> None: ...


class Worker:
    def __init__(self, container: Container, owner: WorkerOwner, options: LaunchOptions) -> None:
        self.container = container
        self.ready = False
        self.calls: OrderedDict[int, Call[Any]] = OrderedDict()
        self.recalling: set[int] = set()
        self.busy_since = 0.0  # When the first in line got there.
        self.meter = Meter()  # The journal reads it.
        self._first = 0
        self._owner = owner
        self._resolver = owner.resolver
        self._numbers = itertools.count(1)
        self._deliveries = Deliveries(self._put)
        self._cancels_until = 0.0
        self._deadline: float | None = None  # When the running call's time is up.
        self._probe = 0
        self.overran = False
        self._decoder = Decoder()
        self._close_error = b""
        self._printer = Printer()
        self._channel = Channel(self)
        self.process = container.launch(
            COMMAND, **LaunchOptions(on_output=self._printer, channel=self._channel) | options
        )

    @property
    def round_trip(self) -> float:
        return self._channel.round_trip

    @property
    def takes_calls_ahead(self) -> bool:
        return not self._cancels_until or time.monotonic() > self._cancels_until

    def send(self, call: Call[Any], folder: bytes = b"") -> None:
        work = call._work
        assert work
        ticket = call._ticket = next(self._numbers)
        call._worker = self
        self.calls[ticket] = call
        snapshot = self._deliveries.send(work.snapshot) if work.snapshot else 0
        if folder:
            self._put(Kind.FOLDER, ticket, folder)
        if call._checkpoint:
            self._put(Kind.RESUME, ticket, call._checkpoint)
        limit = work.needs.timeout
        terms = WORK.pack(snapshot, work.context, 0 if limit == math.inf else limit)
        start = header(work.kind, ticket, WORK.size + work.size) + terms
        if work.size < CHANNEL_CHUNK_BYTES:
            self._channel.send(start + b"".join(work.arguments), ticket)
        else:
            for part in (start, *work.arguments):
                self._channel.send(part)
            self._channel.send(b"", ticket)
        if len(self.calls) == 1:
            self.meter.set(True)
            self._promote()

    def recall(self, calls: Iterable[Call[Any]] | None = None) -> None:
        """Take back these calls, or all that were sent ahead, unless they begin first."""
        tickets = {
            call._ticket for call in calls or itertools.islice(self.calls.values(), 1, None)
        } - self.recalling
        if tickets:
            self.recalling |= tickets
            self._channel.recall(tickets)

    def expect_cancels(self) -> None:
        """One cancel is seldom alone. With all calls back here, the rest need not ask the node."""
        self._cancels_until = time.monotonic() + CANCELLING_SECONDS
        self.recall()

    def check_time_limit(self, now: float) -> None:
        """The evaluator enforces a limit itself, unless the call has taken over the alarm signal.

        Silence proves nothing, since the driver or its link may have been stopped. But the shim answers a
        recall only after all that it has had from the evaluator.
        """
        if self._deadline and not self._probe and now > self._deadline + OVERRUN_SECONDS:
            self._probe = next(self._numbers)
            self._channel.recall([self._probe])

    def pass_on(self, call: Call[Any]) -> None:
        """Tell the call what it has been asked, once it is first in line and so will stay here."""
        if call._ticket != next(iter(self.calls)) or call._ticket in self.recalling:
            return
        for message in call._outbox:
            self._put(Kind.MESSAGE, call._ticket, message)
        call._outbox = ()
        if call._stop_asked:
            self._put(Kind.STOP, call._ticket)
        elif call._suspend_asked:
            self._put(Kind.SUSPEND, call._ticket)

    def evacuate(self) -> None:
        """Recall what waits, and ask what runs to end at a checkpoint."""
        self.recall()
        for ticket in self.calls:
            self._put(Kind.SUSPEND, ticket)

    def on_data(self, data: bytes) -> None:
        packets = self._decoder.feed(data)
        if not packets:
            return
        with self._owner.lock:
            before = len(self.calls), self.ready
            for kind, ticket, body in packets:
                if kind == _RESULT and (call := self.calls.get(ticket)):
                    self._on_result(call, body)
                else:
                    self._on_packet(kind, ticket, body)
            if before != (len(self.calls), self.ready):
                self._moved_on()
            self._owner.lock.notify_all()

    def on_recalled(self, asked: frozenset[int], taken: frozenset[int]) -> None:
        with self._owner.lock:
            if self._probe in asked:
                self.overran = True
                self.process.stop(0)
            self.recalling -= asked
            returned = []
            for ticket in sorted(asked & self.calls.keys()):
                call = self.calls[ticket]
                if ticket in taken:
                    self._remove(call)
                    self._put(Kind.DROP, ticket)
                    if call._cancelling and not call._begun:
                        call._withdraw()
                    else:
                        returned.append(call)
                call._cancelling = False
            self._owner.on_returned(returned)
            self._moved_on()
            self._owner.lock.notify_all()

    def on_closed(self, outcome: Exited | ReefError) -> None:
        self._resolver.do(self._end, outcome)

    def _on_packet(self, kind: int, ticket: int, body: Body) -> None:
        if kind == Kind.READY:
            self.ready = True
        elif kind == Kind.FIND_MODULE:
            self._put(Kind.MODULE, ticket, self._deliveries.find_module(bytes(body)))
        elif kind == Kind.CLOSE_ERROR:
            self._close_error = bytes(body)
        elif (call := self.calls.get(ticket)) is None:
            pass  # From a thread that a finished call left running.
        elif kind == Kind.TIMER_STARTED and call._work:
            self._deadline = time.monotonic() + call._work.needs.timeout
        elif kind == Kind.TIMER_STOPPED:
            self._deadline, self._probe = None, 0
        elif kind == Kind.CHECKPOINT:
            call._checkpoint = body
        elif kind == Kind.PROGRESS:
            call._progress = body
            if call._promise:
                call._promise.post(CallProgress(call), last=False)
        elif kind == Kind.MESSAGE and call._promise:
            call._promise.post(CallMessage(call, body), last=False)
        elif kind == Kind.MESSAGE:
            if call._inbox is None:
                call._inbox = Messages()
            call._inbox.append(body)
        else:
            self._on_failure(call, kind, body)

    def _on_result(self, call: Call[Any], body: Body) -> None:
        self._remove(call)
        self.meter.calls += 1
        self._owner.on_settled(call, self, _RESULT)
        self._resolver.settle(call, body)
        call._work, call._checkpoint = None, b""  # A failed call keeps them, so that it can be resumed.

    def _on_failure(self, call: Call[Any], kind: int, body: Body) -> None:
        self._remove(call)
        if kind == Kind.SUSPENDED and not call._suspend_asked:
            self._owner.on_returned([call])  # It is only being moved.
            return
        self.meter.calls += 1
        self.meter.raised += kind == Kind.ERROR
        self._owner.on_settled(call, self, kind)
        if kind == Kind.SUSPENDED:
            self._resolver.settle(call, CallSuspended("The call was suspended at a checkpoint."))
        elif kind == Kind.STOPPED:
            self._resolver.settle(call, CallStopped("The call was stopped."))
        elif kind == Kind.NO_CONTEXT:
            self._resolver.settle(
                call, ContextUnavailable("The call's context was never made, or is closed.")
            )
        else:
            self._resolver.settle(call, body, failed=True)

    def _end(self, outcome: Exited | ReefError) -> None:
        self._printer.flush()
        with self._owner.lock:
            self.ready = False
            calls = list(self.calls.values())
            # Only the shim knows for sure. Without it, the first in line is the best guess.
            last = self._channel.last_taken
            running = self.calls.get(last) if last is not None else next(iter(calls), None)
            if running:
                running._begin()
            for call in calls:
                self._remove(call)
                if last is None:
                    call._begin()  # It may have run, so `cancel` can no longer say that it has not.
                if call._cancelling and not call._begun:
                    call._withdraw()
                call._cancelling = False
            close_error = load_error(self._close_error) if self._close_error else None
            waiting = [call for call in calls if call is not running and not call._over]
            guessed = last is None and bool(waiting)
            self._owner.on_ended(self, Ending(outcome, running, waiting, close_error, guessed))
            self._owner.lock.notify_all()

    def _moved_on(self) -> None:
        if self.calls:
            self._promote()
        else:
            self._deliveries.forget_dropped()
        self._owner.on_room(self)

    def _promote(self) -> None:
        first = next(iter(self.calls.values()))
        if first._ticket != self._first:
            self._first, self.busy_since = first._ticket, time.monotonic()
        if first._ticket not in self.recalling:
            first._begin()
            if first._outbox or first._stop_asked or first._suspend_asked:
                self.pass_on(first)

    def _remove(self, call: Call[Any]) -> None:
        del self.calls[call._ticket]
        if not self.calls:
            self.meter.set(False)
        call._worker = None

    def _put(self, kind: Kind, ticket: int, body: Body = b"") -> None:
        self._channel.send(header(kind, ticket, len(body)))
        if body:
            self._channel.send(bytes(body))
