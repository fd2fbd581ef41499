"""The one way into the state machine."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from reef_azbatch.core.inputs import Input
from reef_azbatch.driver import forks


class Inbox:
    """Hands inputs to one consumer, in order and one at a time, on the driver's loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._queue: deque[Input] = deque()
        self._consume: Callable[[Input], None] | None = None
        self._wake_due = False
        self._draining = False

    def connect(self, consume: Callable[[Input], None]) -> None:
        self._consume = consume
        self._drain()

    def tell(self, happened: Input) -> None:
        """From the loop's own thread."""
        self._queue.append(happened)
        self._drain()

    def post(self, happened: Input) -> None:
        """From any thread. Posts that come close together share one wake-up of the loop."""
        forks.refuse_in_fork()
        self._queue.append(happened)
        if not self._wake_due:
            self._wake_due = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so everything has ended.
                self._loop.call_soon_threadsafe(self._woken)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._loop.call_later, seconds, callback)

    def _woken(self) -> None:
        self._wake_due = False
        self._drain()

    def _drain(self) -> None:
        if self._draining or self._consume is None:
            return
        self._draining = True
        try:
            while self._queue:
                self._consume(self._queue.popleft())
        finally:
            self._draining = False
