"""Ends futures. Unpickling and callbacks can run the user's code, so they get a thread and no lock."""

import logging
import pickle
import queue
import re
import threading
from collections.abc import Callable
from typing import Any

from reef_azbatch.compute.evaluators.call import Call, load_error
from reef_azbatch.protocol import by_value
from reef_azbatch.protocol.calls import Body

log = logging.getLogger(__name__)

SMALL_BYTES = 1024
_NAME_OPCODES = re.compile(b"[%b]" % (pickle.STACK_GLOBAL + pickle.EXT1 + pickle.EXT2 + pickle.EXT4))


class Resolver:
    def __init__(self) -> None:
        self._chores: queue.SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = (
            queue.SimpleQueue()
        )
        self._queued = self._resolved = 0
        self.thread = threading.Thread(target=self._run, name="reef-azbatch-results", daemon=True)
        self.thread.start()

    def do(self, chore: Callable[..., object], *arguments: Any) -> None:
        self._chores.put((chore, arguments))

    def settle(self, call: Call[Any], outcome: Body | BaseException, *, failed: bool = False) -> None:
        """End a call with a pickled result, a pickled failure or an exception. Hold the owner's lock."""
        call._begin()
        call._over = True
        # A trip to the thread is needed only to keep the order, or to run the user's code.
        if self._queued == self._resolved and not failed and _finish_if_plain(call, outcome):
            return
        self._queued += 1
        self._chores.put((self._resolve_queued, (call, outcome, failed)))

    def close(self) -> None:
        """The thread ends after the chores that it has."""
        self._chores.put(None)

    def _resolve_queued(self, call: Call[Any], outcome: Body | BaseException, failed: bool) -> None:
        try:
            _resolve(call, outcome, failed)
        finally:
            self._resolved += 1

    def _run(self) -> None:
        while item := self._chores.get():
            try:
                item[0](*item[1])
            except BaseException:  # A callback may raise anything, and other futures still need this thread.
                log.exception("A callback failed.")
            del item


def _finish_if_plain(call: Call[Any], outcome: Body | BaseException) -> bool:
    """Only for a small pickle that names no class or function."""
    if type(outcome) is not bytes or len(outcome) >= SMALL_BYTES or _NAME_OPCODES.search(outcome):
        return False
    try:
        return call._finish_unwatched(pickle.loads(outcome))
    except Exception:
        return False  # The thread meets the same error, and fails the future with it.


def _resolve(call: Call[Any], outcome: Body | BaseException, failed: bool) -> None:
    try:
        if isinstance(outcome, BaseException):
            error = outcome
        elif failed:
            error = load_error(outcome)
        else:
            error, value = None, by_value.load_reply(outcome)
    except Exception as unpickling:
        error = unpickling
    if error is None:
        call.set_result(value)
    else:
        call.set_exception(error)
