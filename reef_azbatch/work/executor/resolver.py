"""Ends futures. Unpickling and callbacks can run the user's code, so they get a thread and no lock."""

import linecache
import logging
import pickle
import queue
import re
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from reef_azbatch.errors import RemoteError, RemoteTraceback
from reef_azbatch.protocol import by_value
from reef_azbatch.protocol.calls import Body
from reef_azbatch.work.executor.call import Call

log = logging.getLogger(__name__)

SMALL_BYTES = 1024
_BARE_FRAME = re.compile(r'^  File "(.+)", line (\d+), in .*\n(?!    )', re.MULTILINE)
_NAME_OPCODES = re.compile(b"[%b]" % (pickle.STACK_GLOBAL + pickle.EXT1 + pickle.EXT2 + pickle.EXT4))


class Resolver:
    def __init__(self) -> None:
        self._actions: queue.SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = (
            queue.SimpleQueue()
        )
        self.unresolved: deque[Call[Any]] = deque()
        self.thread = threading.Thread(target=self._run, name="reef-azbatch-results", daemon=True)
        self.thread.start()

    def do(self, action: Callable[..., object], *arguments: Any) -> None:
        self._actions.put((action, arguments))

    def resolve_now(self, call: Call[Any], result: Body) -> bool:
        """End a future on this thread, unless that could run the user's code or change the order.

        That takes a small pickle that names no class or function. Hold the runner's lock for both methods.
        """
        if self.unresolved or len(result) >= SMALL_BYTES or _NAME_OPCODES.search(result):
            return False
        try:
            return call.finish_unless_called_back(pickle.loads(result))
        except Exception:
            return False  # The thread meets the same error, and fails the future with it.

    def resolve(self, call: Call[Any], outcome: Body | BaseException, *, failed: bool) -> None:
        """End a future with a pickled result, a pickled failure or an exception."""
        self.unresolved.append(call)
        self.do(self._resolve_queued, call, outcome, failed)

    def close(self) -> None:
        """The thread ends after the actions that it has."""
        self._actions.put(None)

    def _resolve_queued(self, call: Call[Any], outcome: Body | BaseException, failed: bool) -> None:
        try:
            _resolve(call, outcome, failed)
        finally:
            self.unresolved.popleft()

    def _run(self) -> None:
        while item := self._actions.get():
            try:
                item[0](*item[1])
            except BaseException:  # A callback may raise anything, and other futures still need this thread.
                log.exception("A callback failed.")
            del item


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


def load_error(body: Body) -> BaseException:
    pickled, summary, trace = pickle.loads(body)
    try:
        error: BaseException = by_value.load_reply(pickled)
        assert isinstance(error, BaseException)
    except Exception:
        error = RemoteError(summary)
    cause = RemoteTraceback("\n" + _BARE_FRAME.sub(_add_source, trace).rstrip())
    BaseException.__setattr__(error, "__cause__", cause)  # The class may be frozen.
    return error


def _add_source(frame: re.Match[str]) -> str:
    """The node has no copy of the script or notebook, but the driver does."""
    source = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {source}\n" if source else frame[0]
