"""Passes the events of some requests to a function, so that the program needs no event loop for them."""

import asyncio
import contextlib
import inspect
import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from reef_azbatch.driver.event_queue import Dispatcher, EventQueue, Promise
from reef_azbatch.driver.events import Event
from reef_azbatch.errors import BadInput, ReefError

log = logging.getLogger(__name__)


def _log(error: Exception) -> None:
    log.error("An event could not be handled.", exc_info=error)


def check_handlers(on_event: object, on_error: object) -> None:
    if not callable(on_event) or not callable(on_error):
        raise BadInput("What handles events or errors must be a function that takes one argument.")
    if inspect.iscoroutinefunction(on_event) or inspect.iscoroutinefunction(on_error):
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise BadInput("An async function can handle events only if a running loop subscribes.") from None


class Subscription:
    """From `ResourceManager.subscribe`. It has a thread only while it has containers or promises."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        on_event: Callable[[Event], object],
        on_error: Callable[[Exception], object] | None,
    ) -> None:
        check_handlers(on_event, on_error or _log)
        self._lock = dispatcher.lock
        self._queue = EventQueue(dispatcher, self._start)
        self._on_event = on_event
        self._on_error = on_error or _log
        is_async = any(map(inspect.iscoroutinefunction, (on_event, on_error)))
        self._loop = asyncio.get_running_loop() if is_async else None
        self._thread: threading.Thread | None = None
        self._cancelled = False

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
        try:
            if self._cancelled:
                return
            if self._loop:
                self._call_on(self._loop, function)
            else:
                function()
        except BaseException as raised:
            error = raised if isinstance(raised, Exception) else ReefError(f"A handler raised {raised!r}.")
            if not failed:
                raise error from raised.__cause__
            _log(error)

    def _call_on(self, loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> None:
        """Waits for it. Once the loop has closed, the subscription is cancelled."""
        ended: Future[asyncio.Task[None]] = Future()

        async def call() -> None:
            if not self._cancelled and inspect.isawaitable(result := function()):
                await result

        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(lambda: loop.create_task(call()).add_done_callback(ended.set_result))
        while not wait([ended], timeout=0.2).done:
            if loop.is_closed():
                return self.cancel()
        return ended.result().result()
