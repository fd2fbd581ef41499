"""Ends the open jobs on SIGTERM or SIGHUP, and then lets the signal kill the process.

The handler stands in only for the default action, and only while there is a job to end. Like that action
it runs no more of the program: the main thread stays in the handler while another thread ends the jobs.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import os
import signal
import threading
import time
from typing import Any, Protocol

from reef_azbatch.errors import ReefError

# Windows kills a process without asking it.
SIGNALS = (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else ()
# For processes to stop and outputs to arrive. Whoever sent SIGTERM may send SIGKILL after 10 s.
ORDERLY_SECONDS = 5.0
LONGEST_SECONDS = 40.0
# A job's loop that is silent for this long may be waiting for a lock that the main thread holds.
STUCK_SECONDS = 1.0

# Python's C interface to a signal's action, which any thread may use. None is the default action.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Job(Protocol):
    """None of these takes a lock."""

    def order(self, order: str) -> None: ...
    def responds(self, timeout: float) -> bool: ...
    @property
    def ended(self) -> bool: ...
    @property
    def closing_error(self) -> BaseException | None: ...


_jobs: set[Job] = set()
_dying = False
_main_held = False
_let_main_go = False
_forking = threading.local()


def watch(job: Job) -> None:
    _jobs.add(job)
    _update()


def unwatch(job: Job) -> None:
    if not _dying:
        _jobs.discard(job)
        _update()


def wait_if_dying() -> None:
    """Keeps the interpreter from exiting by itself, with the jobs half ended."""
    while _dying:
        time.sleep(0.05)


def _update() -> None:
    if threading.current_thread() is threading.main_thread():
        _set_handlers()
    elif SIGNALS and _changes() and signal.getsignal(signal.SIGURG) is _set_handlers:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


def _has_default_action(number: int) -> bool:
    """`signal.getsignal` alone would miss a handler that was set from C, as `faulthandler`'s is."""
    return signal.getsignal(number) is signal.SIG_DFL and not _get_action(number)


def _changes() -> dict[int, Any]:
    if _jobs or _dying:
        return {number: _on_signal for number in SIGNALS if _has_default_action(number)}
    return {number: signal.SIG_DFL for number in SIGNALS if signal.getsignal(number) is _on_signal}


def _set_handlers(*_: object) -> None:
    with contextlib.suppress(ValueError):  # In an embedded interpreter, no thread may be allowed to.
        for number, handler in _changes().items():
            signal.signal(number, handler)


def _on_signal(number: int, _: object) -> None:
    """A repeated signal changes nothing: `timeout` and a closing terminal each send two."""
    global _dying, _main_held, _let_main_go
    if _main_held or signal.getsignal(number) is not _on_signal:
        return  # In the second case the program's own handler has called the one that it replaced.
    _main_held, _let_main_go = True, False
    try:
        if not _dying:
            _dying = True
            # `threading` would take a lock, which the interrupted code may hold.
            _thread.start_new_thread(_end_and_die, (number, threading.get_ident()))
        while not _let_main_go:
            time.sleep(0.01)
    finally:
        _main_held = False


def _end_and_die(number: int, main_thread: int) -> None:
    try:
        _end_jobs(number, main_thread)
    finally:
        _set_action(number, None)
        os.kill(os.getpid(), number)
        time.sleep(1)
        os._exit(128 + number)  # The first process of a container is immune to that action.


def _end_jobs(number: int, main_thread: int) -> None:
    global _let_main_go
    start = time.monotonic()
    while left := [job for job in list(_jobs) if not job.ended]:
        if (waited := time.monotonic() - start) > LONGEST_SECONDS:
            _say("The job could not be ended in time, and may be billing. See `reef-azbatch jobs`.")
            break
        for job in left:
            job.order("close" if waited < ORDERLY_SECONDS else "abort")
        if not all(job.responds(STUCK_SECONDS) for job in left):
            _let_main_go = True
        time.sleep(0.02)
        if not _main_held:
            signal.pthread_kill(main_thread, number)
    for job in list(_jobs):
        if isinstance(error := job.closing_error, ReefError):
            _say(str(error))


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # After SIGHUP the terminal is gone.
        os.write(2, f"reef-azbatch: {message}\n".encode(errors="replace"))


def _before_fork() -> None:
    # Python drops a signal that reaches its handler in a child that is only just starting.
    ours = [number for number in SIGNALS if signal.getsignal(number) is _on_signal]
    _forking.blocked = set(ours) - signal.pthread_sigmask(signal.SIG_BLOCK, ours)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, getattr(_forking, "blocked", ()))


def _after_fork_in_child() -> None:
    global _dying, _main_held
    _dying = _main_held = False
    _jobs.clear()
    _set_handlers()
    _after_fork()


if SIGNALS:
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
    # Only the main thread may set a handler. Others ask it to with SIGURG, which does nothing by default.
    if _has_default_action(signal.SIGURG):
        with contextlib.suppress(ValueError):  # This is not the main thread.
            signal.signal(signal.SIGURG, _set_handlers)
