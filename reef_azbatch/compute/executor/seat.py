"""A container of an executor, with the evaluator that is in it now."""

from __future__ import annotations

import math
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from reef_azbatch.compute.evaluators.call import Call
from reef_azbatch.compute.evaluators.worker import Worker
from reef_azbatch.compute.executor.lane import Lane
from reef_azbatch.compute.executor.pace import SLOW_FACTOR, Pace
from reef_azbatch.driver.process import Process
from reef_azbatch.protocol.contract import CHANNEL_CHUNK_BYTES

# Calls that were sent ahead are not taken back to save less than this.
SLOW_SECONDS = 0.5


def goes_alone(call: Call[Any]) -> bool:
    """Whether the call waits for an idle evaluator, with nothing sent behind it.

    A cost is a promise about order, a time limit ends the evaluator, and large values fill the link.
    A suspect can be blamed, or cleared, only if it is alone.
    """
    assert call._work
    needs = call._work.needs
    if call._suspect or call._work.size > CHANNEL_CHUNK_BYTES:
        return True
    return needs.cost is not None or needs.timeout != math.inf or needs.files is not None


@dataclass(eq=False)
class Seat:
    lane: Lane
    worker: Worker
    false_starts: int = 0  # Evaluators here that died, in a row, with no call to blame.
    initializing: Call[Any] | None = None
    initialized: bool = False
    leaving: bool = False  # It takes no more calls.
    evicted: bool = False
    stalled: bool = False  # Nothing is sent behind its running call.
    calls_left: int = sys.maxsize  # Before its evaluator is replaced.
    taken_at: float = field(default_factory=time.monotonic)
    idle_since: float = field(default_factory=time.monotonic)
    # A call with files, and the process that holds those on the node.
    filed_call: Call[Any] | None = None
    holder: Process | None = None
    files_placed: bool = False
    pace: Pace = field(default_factory=Pace)
    _finished: int = 0
    _counted_at: float = 0.0

    @property
    def is_open(self) -> bool:
        busy = self.leaving or self.initializing or self.filed_call
        return self.worker.ready and not busy and self.calls_left > 0

    @property
    def is_idle(self) -> bool:
        return self.is_open and not self.worker.calls

    @property
    def room(self) -> int:
        """How many more calls it can be sent now."""
        if not self.is_open:
            return 0
        if self.stalled or self.worker.recalling or not self.worker.takes_calls_ahead:
            return 0 if self.worker.calls else 1
        return min(self.pace.window, self.calls_left) - len(self.worker.calls)

    def is_slow(self, now: float) -> bool:
        """Whether its running call, or its calls as a whole, take much longer than was expected."""
        held, usual = len(self.worker.calls), self.pace.usual_seconds
        if held > 2 * self.pace.window and held * usual > SLOW_SECONDS:
            return True
        return held > 1 and now - self.worker.busy_since > max(SLOW_SECONDS, SLOW_FACTOR * usual)

    def note_finished(self) -> None:
        if not self._finished:
            self._counted_at = self.worker.busy_since
        self._finished += 1
        self.calls_left -= 1
        self.stalled = False
        self.false_starts = 0

    def update_pace(self) -> None:
        if self._finished:
            self.pace.note(self._finished, time.monotonic() - self._counted_at, self.worker.round_trip)
            self._finished = 0
