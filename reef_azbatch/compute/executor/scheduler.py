"""Gives calls to whichever evaluator is free, and decides what becomes of them when one ends.

One lock guards it all. It is taken by the users' threads, the driver's loop and the executor's own two.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
import weakref
from concurrent.futures import BrokenExecutor
from functools import partial
from typing import Any

from reef_azbatch.compute.evaluators.call import Call, Work
from reef_azbatch.compute.evaluators.resolver import Resolver
from reef_azbatch.compute.evaluators.worker import Ending, Worker
from reef_azbatch.compute.executor.lane import Lane
from reef_azbatch.compute.executor.seat import Seat, goes_alone
from reef_azbatch.compute.snapshots.snapshots import Snapshots
from reef_azbatch.driver.container import Container
from reef_azbatch.driver.events import Exited
from reef_azbatch.driver.launch_spec import LaunchOptions
from reef_azbatch.driver.output import Output
from reef_azbatch.errors import (
    CallStopped,
    CallTimeout,
    ContainerLost,
    ContainerUnavailable,
    LaunchCancelled,
    PythonMismatch,
)
from reef_azbatch.units import counted

# Its working folder holds a call's files, for as long as the call needs them.
HOLDER = ("sh", "-c", "pwd; while :; do sleep 86400; done")
MOST_FALSE_STARTS = 3


class Scheduler:
    def __init__(self, snapshots: Snapshots, initializer: Work | None, retries: int, calls_each: int) -> None:
        self.lock = threading.Condition()
        self.snapshots = snapshots
        self._calls_each = calls_each
        self.resolver = Resolver()
        self.lanes: list[Lane] = []
        self.seats: dict[Container, Seat] = {}
        self.unfinished = 0
        self.broken: BaseException | None = None
        self._initializer = initializer
        self._retries = retries
        self._order = itertools.count()
        self._idle: dict[Seat, None] = {}
        self._roomy: dict[Seat, None] = {}
        self._ended_busy: weakref.WeakSet[Container] = weakref.WeakSet()

    def submit(self, call: Call[Any], lane: Lane) -> None:
        call._place, call._order = lane, next(self._order)
        self.unfinished += 1
        lane.unfinished += 1
        lane.add(call)
        if self._idle or self._roomy:
            self._offer(lane)

    def seat(self, lane: Lane, container: Container, false_starts: int = 0) -> None:
        """Start an evaluator in the container."""
        with contextlib.suppress(ContainerUnavailable):  # Then the fleet is about to hear that it has gone.
            worker = Worker(container, self, LaunchOptions())
            self.seats[container] = Seat(lane, worker, false_starts, calls_left=self._calls_each)

    def retire(self, seat: Seat) -> None:
        """Give the container back once it has finished the call that it is running."""
        seat.leaving = True
        seat.worker.recall()
        self.on_room(seat.worker)

    def hold_back(self, seat: Seat) -> None:
        """It is slow, so the calls behind its running one go back to the backlog."""
        seat.stalled = True
        seat.worker.recall()
        self._file(seat)

    def feed_idle(self) -> None:
        """A seat may have fallen idle while the others were in the middle of a recall."""
        if self._idle:
            self._steal_for(next(reversed(self._idle)))

    def had_calls(self, container: Container) -> bool:
        """Whether a lost container held calls. Its evaluator's end may be known by now, or not."""
        seat = self.seats.get(container)
        return bool(seat.worker.calls and not seat.initializing) if seat else container in self._ended_busy

    def fail(self, call: Call[Any], error: BaseException) -> None:
        self._count_out(call)
        self.resolver.settle(call, error)

    def fail_waiting(self, lane: Lane, error: BaseException) -> None:
        while lane.first():
            self.fail(lane.take(), error)

    def break_with(self, error: BaseException) -> None:
        """No call can run any more. Those that are running may still finish."""
        self.broken = self.broken or error
        for lane in self.lanes:
            self.fail_waiting(lane, self.broken)

    # What workers and calls report.

    def workers(self) -> list[Worker]:
        return [seat.worker for seat in self.seats.values()]

    def withdraw(self, call: Call[Any]) -> None:
        if call._in_backlog:
            call._place.waiting -= 1
        self._count_out(call)

    def on_settled(self, call: Call[Any], worker: Worker, kind: int) -> None:
        seat = self.seats[worker.container]
        if call is seat.initializing:
            return
        seat.note_finished()
        if seat.filed_call:
            self._drop_files(seat)
        self._count_out(call)

    def on_returned(self, calls: list[Call[Any]]) -> None:
        for call in calls:
            if self.broken or call._stop_asked:
                self.fail(call, self.broken or CallStopped("The call was stopped."))
            else:
                call._place.add(call)
        for lane in self.lanes:
            self._offer(lane)

    def on_room(self, worker: Worker) -> None:
        seat = self.seats.get(worker.container)
        if seat is None or seat.worker is not worker:
            return
        if seat.filed_call and seat.files_placed and seat.filed_call._worker is not worker:
            self._drop_files(seat)  # It was suspended, to be moved.
        if self._initializer and not seat.initialized and seat.initializing is None and worker.ready:
            seat.initializing = Call(self, self._initializer)
            seat.initializing.add_done_callback(partial(self._on_initialized, seat))
            worker.send(seat.initializing)
        seat.update_pace()
        if seat.leaving and not worker.calls:
            seat.lane.fleet.release(worker.container)
        elif not seat.calls_left:
            worker.process.stop()
        while (room := seat.room) > 0 and (lane := self._lane_for(seat)):
            self._send(seat, lane.take())
            while room > 1 and not seat.stalled and (call := lane.first()) and not goes_alone(call):
                worker.send(lane.take())
                room -= 1
        self._file(seat)
        if seat.is_idle:
            self._steal_for(seat)

    def on_ended(self, worker: Worker, ending: Ending) -> None:
        seat = self.seats.pop(worker.container)
        self._idle.pop(seat, None)
        self._roomy.pop(seat, None)
        unsent = [seat.filed_call] if seat.filed_call and not seat.files_placed else []
        self._drop_files(seat)
        running = None if ending.running is seat.initializing else ending.running
        again = [call for call in (*ending.waiting, *unsent) if call is not seat.initializing]
        blameless = seat.evicted or ending.was_stopped or _is_platforms_doing(ending)
        if running and isinstance(ending.outcome, ContainerLost):
            self._ended_busy.add(worker.container)
        if running and ending.guessed and not blameless:
            for call in (running, *ending.waiting):
                call._suspect = True
            blameless = True
        if running and (error := self._judge(running, seat, ending, blameless)):
            self.fail(running, error)
        elif running:
            again.append(running)
        false_starts = seat.false_starts + 1 if running is None and not blameless else 0
        if isinstance(error := ending.error(), PythonMismatch):
            self.break_with(error)
        elif false_starts == MOST_FALSE_STARTS:
            self.break_with(_broken(f"Evaluators keep dying before their first call. {error}", error))
        self.on_returned(again)
        if self.broken or seat.leaving or (ending.was_stopped and seat.calls_left):
            seat.lane.fleet.release(worker.container)
        elif not isinstance(ending.outcome, ContainerLost | LaunchCancelled):
            self.seat(seat.lane, worker.container, false_starts)
            if successor := self.seats.get(worker.container):
                successor.taken_at = seat.taken_at

    def _judge(self, call: Call[Any], seat: Seat, ending: Ending, blameless: bool) -> BaseException | None:
        """The error that ends the call that was running, or None if it is to run again."""
        assert call._work
        limit, outcome = call._work.needs.timeout, ending.outcome
        if limit != math.inf and (
            seat.worker.overran or (isinstance(outcome, Exited) and outcome.signal == "SIGALRM")
        ):
            return CallTimeout(f"The call ran past its time limit of {limit:g} s. {ending.error()}")
        call._crashes += not blameless
        if call._crashes <= self._retries:
            return None
        error = ending.error(
            f"The call ended {counted(call._crashes, 'evaluator')}, so it is not tried again. "
        )
        error.calls = (call,)
        return error

    def _on_initialized(self, seat: Seat, call: Any) -> None:
        with self.lock:
            if (error := call.exception()) is not None:
                self.break_with(_broken(f"The initializer failed: {error!r}", error))
            else:
                seat.initializing, seat.initialized = None, True
                self.on_room(seat.worker)

    # Placing calls.

    def _offer(self, lane: Lane) -> None:
        """Place the lane's backlog: on idle evaluators, and then in turn on those with room."""
        while call := lane.first():
            # The latest to fall idle first, so that under a light load the rest stay idle and are given back.
            seats = itertools.chain(reversed(self._idle), () if goes_alone(call) else self._roomy)
            seat = next((seat for seat in seats if seat.lane.size.holds(lane.size)), None)
            if seat is None:
                return
            self._send(seat, lane.take())
            self._file(seat)

    def _lane_for(self, seat: Seat) -> Lane | None:
        """Its own lane first, since no smaller container can help there."""
        for lane in (seat.lane, *self.lanes) if len(self.lanes) > 1 else self.lanes:
            if (
                (call := lane.first())
                and seat.lane.size.holds(lane.size)
                and (seat.is_idle or not goes_alone(call))
            ):
                return lane
        return None

    def _file(self, seat: Seat) -> None:
        """Put the seat at the back of the line that it belongs in, if any."""
        self._idle.pop(seat, None)
        self._roomy.pop(seat, None)
        if seat.is_idle:
            self._idle[seat] = None
            seat.idle_since = time.monotonic()
        elif seat.room > 0:
            self._roomy[seat] = None

    def _steal_for(self, idler: Seat) -> None:
        if self.unfinished < 2:
            return
        fitting = (seat for seat in self.seats.values() if seat.worker.calls and not seat.worker.recalling)
        if seat := max(fitting, key=lambda seat: len(seat.worker.calls), default=None):
            waiting = itertools.islice(seat.worker.calls.values(), 1, None)
            if calls := [call for call in waiting if idler.lane.size.holds(call._place.size)]:
                seat.worker.recall(calls)
                self._file(seat)

    def _send(self, seat: Seat, call: Call[Any]) -> None:
        assert call._work
        seat.stalled = goes_alone(call)
        if (files := call._work.needs.files) is None:
            seat.worker.send(call)
            return
        call._begin()
        seat.filed_call = call
        with contextlib.suppress(ContainerUnavailable):  # Its evaluator's end will return the call.
            seat.holder = seat.worker.container.launch(
                HOLDER,
                files=files,
                grace=0,
                on_output=partial(self._on_files_placed, seat, call, bytearray()),
            )

    def _on_files_placed(self, seat: Seat, call: Call[Any], folder: bytearray, output: Output) -> None:
        with self.lock:
            folder += output.data if output.stream == "stdout" else b""
            if (
                folder.endswith(b"\n")
                and seat.filed_call is call
                and not seat.files_placed
                and seat.worker.ready
            ):
                seat.files_placed = True
                seat.worker.send(call, bytes(folder[:-1]))

    def on_files_refused(self, seat: Seat, error: BaseException) -> None:
        call = seat.filed_call
        assert call
        self._drop_files(seat)
        self.fail(call, error)
        self.on_room(seat.worker)

    def _drop_files(self, seat: Seat) -> None:
        if seat.holder:
            seat.holder.stop()
        seat.filed_call = seat.holder = None
        seat.files_placed = False

    def _count_out(self, call: Call[Any]) -> None:
        call._place.unfinished -= 1
        self.unfinished -= 1
        if not self.unfinished:
            self.lock.notify_all()


def _is_platforms_doing(ending: Ending) -> bool:
    outcome = ending.outcome
    return isinstance(outcome, LaunchCancelled) or (
        isinstance(outcome, ContainerLost) and outcome.by_platform
    )


def _broken(message: str, cause: BaseException) -> BrokenExecutor:
    error = BrokenExecutor(message)
    error.__cause__ = cause
    return error
