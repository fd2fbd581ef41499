"""Closes the managers and executors that are still open when Python exits, newest first."""

import concurrent.futures.thread  # noqa: F401  (Its own hook must be registered before ours, to run after it.)
import contextlib
import logging
import os
import threading
from collections.abc import Callable

from reef_azbatch.driver import fatal_signals
from reef_azbatch.errors import ReefError

log = logging.getLogger(__name__)

_hooks: dict[Callable[[], None], int] = {}


def register(hook: Callable[[], None]) -> None:
    _hooks[hook] = os.getpid()


def unregister(hook: Callable[[], None]) -> None:
    _hooks.pop(hook, None)


def _run(hook: Callable[[], None]) -> None:
    try:
        hook()
    except ReefError as error:
        log.error("%s", error)


def _run_all() -> None:
    fatal_signals.wait_if_dying()
    with contextlib.ExitStack() as stack:
        for hook, pid in list(_hooks.items()):
            if pid == os.getpid():  # A forked child has the objects, but not their threads.
                stack.callback(_run, hook)


# `atexit` would be too late: by then the thread pools that closing needs have been shut down.
threading._register_atexit(_run_all)  # type: ignore[attr-defined]
