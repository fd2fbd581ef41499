"""Closes the managers and executors that are still open when Python exits, newest first."""

import contextlib
import logging
import os
from collections.abc import Callable

from reef_azbatch.driver import cpython, fatal_signals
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


cpython.register_exit_hook(_run_all)
