"""A `Future` of two objects instead of a dozen, since collecting garbage was most of a call's cost.

It keeps the private fields that `wait` and `as_completed` use. No other module touches those.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from reef_azbatch.forks import refuse_in_fork

T = TypeVar("T")
_RLock: Any = type(threading.RLock())


class _Condition(_RLock):  # type: ignore[misc]
    """The part of `threading.Condition` that a future uses."""

    __slots__ = ("_sleepers",)

    def __init__(self) -> None:
        self._sleepers: tuple[Any, ...] = ()

    def wait(self, timeout: float | None = None) -> bool:
        refuse_in_fork()
        sleeper = threading.Lock()
        sleeper.acquire()
        self._sleepers += (sleeper,)
        depth = self._release_save()
        try:
            return sleeper.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self._acquire_restore(depth)
            self._sleepers = tuple(other for other in self._sleepers if other is not sleeper)

    def notify_all(self) -> None:
        if sleepers := self._sleepers:
            self._sleepers = ()
            for sleeper in sleepers:
                sleeper.release()


def release_interrupted(futures: Iterable[Future[Any]]) -> None:
    """Ctrl-C in `wait` or `as_completed` can leave this thread holding the locks of their futures."""
    for future in futures:
        condition: Any = future._condition
        while condition._is_owned():
            condition.release()


def show_cancelled(future: Future[Any]) -> None:
    """Harmless if it has been done."""
    Future.cancel(future)
    with future._condition:
        if future._state == "CANCELLED":
            future.set_running_or_notify_cancel()  # Which is what wakes `wait` and `as_completed`.


class LightFuture(Future[T]):
    # The waiters and the callbacks, which most futures never have.
    _watchers: tuple[list[Any], list[Any]] | None = None

    def __init__(self) -> None:
        self._condition: Any = _Condition()
        self._state = "PENDING"
        self._result = self._exception = None

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._watched()[0]

    @property
    def _done_callbacks(self) -> list[Any]:
        return self._watched()[1]

    def set_result(self, result: T) -> None:
        if not self.finish_unwatched(result):
            super().set_result(result)

    def finish_unwatched(self, result: T) -> bool:
        """Set the result and return True, unless that could run a callback."""
        with self._condition:
            if self._watchers or self._state != "RUNNING":
                return False
            self._result, self._state = result, "FINISHED"
            self._condition.notify_all()
            return True

    def _watched(self) -> tuple[list[Any], list[Any]]:
        refuse_in_fork()
        with self._condition:
            self._watchers = self._watchers or ([], [])
            return self._watchers
