"""Blocking work, kept off the loop so that heartbeats are never late."""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Threads:
    """A pool whose threads never end, and that nobody waits for at exit.

    Work that is cancelled before its turn is skipped. Work that has begun is abandoned.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._started = 0
        self._unfinished = 0
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]]] = queue.SimpleQueue()

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        if self._started <= self._unfinished and self._started < self._limit:
            threading.Thread(target=self._work, daemon=True).start()
            self._started += 1
        self._unfinished += 1
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put((future, lambda: function(*args, **kwargs)))
        return future

    def _work(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, future: asyncio.Future[T], job: Callable[[], T]) -> None:
        try:
            result = None if future.cancelled() else job()
        except Exception as error:
            self._loop.call_soon_threadsafe(self._settle, future, None, error)
        else:
            self._loop.call_soon_threadsafe(self._settle, future, result, None)

    def _settle(self, future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
        self._unfinished -= 1
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)


async def finish_before_cancel(work: asyncio.Future[T], *, on_cancel: Callable[[], None]) -> T:
    """Await work that must not be abandoned: a cancellation takes effect once it is over."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.gather(work, return_exceptions=True)
        raise
