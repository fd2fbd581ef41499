"""How quickly a worker gets through calls, and so how many to send ahead."""

import math

from reef_azbatch.protocol.contract import MAX_TICKETS

# The work that is sent ahead, on top of what hides the way there and back.
AHEAD_SECONDS = 0.05
# A slow answer may only have meant a busy driver, so it counts for no more than this.
LONGEST_ROUND_TRIP_SECONDS = 0.5
MEMORY_SECONDS = 0.1
# Calls this many times as long as usual are of another kind, if that is more than jitter.
SLOW_FACTOR, JITTER_SECONDS = 4, 0.005


class PipelineWindow:
    """An average in which results weigh less as they age. It starts slow, so the window opens in steps."""

    def __init__(self) -> None:
        self.usual_seconds = AHEAD_SECONDS
        self.size = 2
        self._seconds = AHEAD_SECONDS
        self._calls = 1.0

    def note(self, calls: int, seconds: float, round_trip: float) -> None:
        """Results come in bunches. This one took `seconds`, with any wait for the link."""
        round_trip = min(round_trip, LONGEST_ROUND_TRIP_SECONDS)
        kept = math.exp(-seconds / (MEMORY_SECONDS + round_trip))
        if seconds - round_trip > JITTER_SECONDS + SLOW_FACTOR * calls * self.usual_seconds:
            kept = 0.0  # Or a thousand quick calls would outweigh them for a long while.
        self._seconds = kept * self._seconds + seconds
        self._calls = kept * self._calls + calls
        self.usual_seconds = max(1e-6, self._seconds / self._calls)
        # While the link sets the pace, a window is used up in one round trip. Allowing two doubles it.
        ahead = AHEAD_SECONDS + 2 * round_trip
        self.size = min(MAX_TICKETS, 1 + math.ceil(ahead / self.usual_seconds))
