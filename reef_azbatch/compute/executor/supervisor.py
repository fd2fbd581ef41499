"""An executor's own thread: follows the manager's events, and keeps as many containers as the calls need."""

import contextlib
import logging
import math
import sys
import threading
import time

from reef_azbatch.compute import wait_notices
from reef_azbatch.compute.evaluators.light_future import release_interrupted
from reef_azbatch.compute.executor.budget import Budget
from reef_azbatch.compute.executor.scheduler import Scheduler
from reef_azbatch.core.notices import WaitReason
from reef_azbatch.driver import exit_hooks
from reef_azbatch.driver.events import Event, EvictionNotice, LaunchFailed, Waiting
from reef_azbatch.driver.manager import ResourceManager
from reef_azbatch.errors import JobEnded, LaunchCancelled, ReefError

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1


class Supervisor:
    def __init__(
        self, manager: ResourceManager, scheduler: Scheduler, max_workers: int, idle_timeout: float
    ) -> None:
        self._manager = manager
        self._scheduler = scheduler
        self.budget = Budget(manager, scheduler, max_workers, idle_timeout)
        self._spared_until = math.inf
        self.shutting_down = False
        self._close_error: ReefError | None = None
        self._finished = threading.Event()
        exit_hooks.register(self._at_exit)
        threading.Thread(target=self._run, name="reef-azbatch-executor", daemon=True).start()

    def shut_down(self, *, cancel: bool) -> None:
        """End the job once every call has ended."""
        with self._scheduler.lock:
            self.shutting_down = True
            if cancel:
                self._spared_until = time.monotonic() + self._manager.settings.stop_grace
                self._cancel_waiting()

    def wait(self) -> None:
        if threading.current_thread() is self._scheduler.resolver.thread:
            raise RuntimeError("A future's callback cannot wait for its own executor. Pass wait=False.")
        try:
            while not self._finished.wait(0.5):
                pass
        except (KeyboardInterrupt, SystemExit):
            self.abandon()
            raise
        if error := self._close_error:
            self._close_error = None
            raise error

    def _at_exit(self) -> None:
        """As with ProcessPoolExecutor, the program's end waits for its calls."""
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.abandon()
        self.shut_down(cancel=False)
        self.wait()

    def abandon(self) -> None:
        """End the job now, and fail whatever has not ended."""
        self.shutting_down = True
        release_interrupted()
        with self._scheduler.lock:
            self._spared_until = -math.inf
            self._cancel_waiting()
            self._scheduler.break_with(JobEnded("The executor was interrupted."))
        self._manager.close()

    def _run(self) -> None:
        scheduler = self._scheduler
        reason: BaseException = JobEnded("The executor has shut down.")
        try:
            self._follow()
        except ReefError as error:
            reason = error
        except Exception as error:
            log.exception("A fault in reef_azbatch ends the executor.")
            reason = error
        with scheduler.lock:
            scheduler.break_with(reason)
        try:
            self._manager.close()
        except ReefError as error:
            self._close_error = error
        exit_hooks.unregister(self._at_exit)
        # By now every evaluator's end is among the resolver's chores, and those add the last ones.
        scheduler.snapshots.clear()
        scheduler.resolver.do(scheduler.resolver.do, self._finished.set)
        scheduler.resolver.do(scheduler.resolver.close)

    def _follow(self) -> None:
        scheduler = self._scheduler
        events = self._manager.events(until_idle=False, timeout=TICK_SECONDS)
        ticked_at = 0.0
        while not (self.shutting_down and not scheduler.unfinished):
            with contextlib.suppress(TimeoutError):
                if (event := next(events, None)) is None:
                    return
                with scheduler.lock:
                    self._on_event(event)
            if (now := time.monotonic()) - ticked_at >= TICK_SECONDS:
                ticked_at = now
                with scheduler.lock:
                    self._tick(now)

    def _on_event(self, event: Event) -> None:
        scheduler = self._scheduler
        for lane in scheduler.lanes:
            try:
                lane.fleet.observe(event)
            except ReefError as error:
                if not self.budget.is_served(lane):
                    scheduler.fail_waiting(lane, error)
        match event:
            case Waiting(reason=reason):
                self.budget.pool_is_full |= reason is WaitReason.POOL_FULL
                # A worker more or less is no news while others get through the calls.
                if reason.is_trouble or not scheduler.seats:
                    wait_notices.tell(event)
                else:
                    log.info("%s", wait_notices.describe(event))
            case EvictionNotice(container=container) if seat := scheduler.seats.get(container):
                seat.evicted = True
                seat.worker.evacuate()
                scheduler.retire(seat)
            case LaunchFailed(container=container, process=process, error=refusal):
                seat = scheduler.seats.get(container)
                if seat and seat.holder is process and not isinstance(refusal, LaunchCancelled):
                    scheduler.on_files_refused(seat, refusal)

    def _tick(self, now: float) -> None:
        scheduler = self._scheduler
        if self._spared_until != math.inf:
            self._cancel_waiting()
        for seat in scheduler.seats.values():
            if seat.is_slow(now):
                scheduler.hold_back(seat)
            seat.worker.check_time_limit(now)
        scheduler.feed_idle()
        self.budget.balance(now)

    def _cancel_waiting(self) -> None:
        """Cancel the calls that have not begun.

        As with ProcessPoolExecutor, the first call for each worker that is starting still runs; but a node
        can take minutes, so those are spared only for a short while.
        """
        scheduler = self._scheduler
        for seat in scheduler.seats.values():
            for call in seat.worker.calls.values():
                call._cancelling = not call._begun
            seat.worker.recall()
        for lane in scheduler.lanes:
            working = sum(seat.lane is lane and seat.is_open for seat in scheduler.seats.values())
            spared = 0 if working or time.monotonic() >= self._spared_until else lane.fleet.size
            for call in lane.calls()[spared:]:
                if not call._begun:
                    call._withdraw()
