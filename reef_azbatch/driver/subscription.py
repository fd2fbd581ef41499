"""Hands the events of some requests to a function, so that nobody need read them."""

import asyncio
import inspect
import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from reef_azbatch.driver.event_queue import Dispatcher, EventQueue, Promise
from reef_azbatch.driver.events import Event

log = logging.getLogger(__name__)


def _log(error: Exception) -> None:
    log.error("An event could not be handled.", exc_info=error)


class Subscription:
    """From `ResourceManager.subscribe`. It has a thread only while it has containers or promises."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        on_event: Callable[[Event], object],
        on_error: Callable[[Exception], object] | None,
    ) -> None:
        self._lock = dispatcher.lock
        self._queue = EventQueue(dispatcher, self._start)
        self._on_event = on_event
        self._on_error = on_error or _log
        self._loop = asyncio.get_running_loop() if inspect.iscoroutinefunction(on_event) else None
        self._thread: threading.Thread | None = None
        self._cancelled = False
        with self._lock:
            dispatcher.queues.add(self._queue)

    def promise(self) -> Promise:
        """As `ResourceManager.promise`, for an event that comes to this subscription."""
        return self._queue.promise()

    def cancel(self) -> None:
        """Hand over no more events. The containers stay yours to release."""
        self._cancelled = True

    def _start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="reef-azbatch-events", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            try:
                for event in self._queue.read(until_idle=True, timeout=math.inf):
                    self._call(partial(self._on_event, event))
            except Exception as error:
                self._call(partial(self._on_error, error), failed=True)
            with self._lock:
                if self._queue.is_idle:
                    self._thread = None
                    return

    def _call(self, function: Callable[[], Any], *, failed: bool = False) -> None:
        async def on_loop() -> None:
            if not self._cancelled and inspect.isawaitable(result := function()):
                await result

        try:
            if self._cancelled:
                return
            if self._loop:
                asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result()
            else:
                function()
        except CancelledError:  # The loop is closing.
            self.cancel()
        except Exception as error:
            if not failed:
                raise
            _log(error)
