"""A clock that leaves out the time for which the driver was paused."""

import time

from reef_azbatch.settings import Timeouts


class AwakeClock:
    """Stands still while the driver is paused, so that no shim is blamed for the silence.

    A long C call, a debugger, SIGSTOP and a closed lid all show as a gap between two readings.
    """

    def __init__(self, timeouts: Timeouts) -> None:
        self.tick = min(0.5, timeouts.heartbeat_interval / 4, timeouts.poll_interval)
        self._longest_step = min(2.0, timeouts.shim_timeout / 4)
        self._now = 0.0
        self._paused = 0.0
        self._read_at = time.monotonic(), time.time()

    def now(self) -> float:
        before, self._read_at = self._read_at, (time.monotonic(), time.time())
        step = self._read_at[0] - before[0]
        # The monotonic clock of some systems stops while the machine sleeps.
        gap = max(step, self._read_at[1] - before[1])
        if gap > self._longest_step:
            self._paused += gap
        self._now += min(step, self._longest_step)
        return self._now

    def take_pause(self) -> float:
        """How long the driver has been paused since this was last called."""
        paused, self._paused = self._paused, 0.0
        return paused
