"""Keeps a forked child away from jobs, once its parent has opened one.

The child has copies of the parent's handles, but not the threads behind them, and gRPC cannot be started
again in it. That stays so after the parent's job has closed.
"""

import os

from reef_azbatch.errors import ReefError

_job_opened = False
_in_fork = False


def note_job_opened() -> None:
    global _job_opened
    _job_opened = True


def in_fork() -> bool:
    """Whether this is a forked child of a process that had opened a job."""
    return _in_fork


def refuse_in_fork() -> None:
    if _in_fork:
        raise ReefError(
            "This process was forked from one that had already used an Executor or a ResourceManager, so it "
            "can neither use its parent's nor open its own. Start it with the 'spawn' or 'forkserver' "
            "method, as in multiprocessing.get_context('spawn'), or fork before the first use."
        )


def _after_fork() -> None:
    global _in_fork
    _in_fork = _job_opened


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)
