"""Ends the open jobs when SIGTERM or SIGHUP is about to kill the process, and then lets it.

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
import weakref
from typing import Protocol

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


_expected: weakref.WeakSet[object] = weakref.WeakSet()
_jobs: set[Job] = set()
_dying = False
_main_held = False
_let_main_go = False
_forking = threading.local()


def expect(manager: object) -> None:
    """Install the handlers early, since a job may be opened later by a thread that cannot."""
    _expected.add(manager)
    _update()


def forget(manager: object) -> None:
    _expected.discard(manager)
    _update()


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
    else:
        # Only the main thread may set a handler. This has it do so as soon as it next runs.
        ctypes.pythonapi.Py_AddPendingCall(_set_handlers_later, None)
        if (_jobs or _expected) and any(map(_has_default_action, SIGNALS)):
            _wake_main_thread()


def _wake_main_thread() -> None:
    """If it waits for a thread, a future or a queue, any signal that is caught makes it run pending calls."""
    # SIGURG does nothing by default, and with this handler it still does nothing.
    if _has_default_action(signal.SIGURG):
        nothing = ctypes.CDLL(None).getpid
        _set_action(signal.SIGURG, ctypes.cast(nothing, ctypes.c_void_p))
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        time.sleep(0.05)
        _set_action(signal.SIGURG, None)


def _has_default_action(number: int) -> bool:
    """`signal.getsignal` alone would miss a handler that was set from C, as `faulthandler`'s is."""
    return signal.getsignal(number) is signal.SIG_DFL and not _get_action(number)


def _set_handlers(_: object = None) -> int:
    needed = _jobs or _expected or _dying
    with contextlib.suppress(ValueError):  # In an embedded interpreter, no thread may be allowed to.
        for number in SIGNALS:
            if needed and _has_default_action(number):
                signal.signal(number, _on_signal)
            elif not needed and signal.getsignal(number) is _on_signal:
                signal.signal(number, signal.SIG_DFL)
    return 0


_set_handlers_later = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_set_handlers)


def _on_signal(number: int, _: object) -> None:
    """A repeated signal changes nothing: `timeout` and a closing terminal each send two."""
    global _dying, _main_held, _let_main_go
    if _main_held:
        return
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
    _expected.clear()
    _set_handlers()
    _after_fork()


if SIGNALS:
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
