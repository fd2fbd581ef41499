"""The user's handle on a launched process."""

from __future__ import annotations

import math
import signal as signals
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reef_azbatch.core.inputs import SignalAsked, StopAsked
from reef_azbatch.driver.events import Exited
from reef_azbatch.driver.launch_spec import LaunchSpec, signal_name
from reef_azbatch.driver.loop.monitor import Feed, Monitor, Nothing
from reef_azbatch.driver.output import Output, Spool
from reef_azbatch.errors import ReefError
from reef_azbatch.units import parse_limit, parse_seconds

if TYPE_CHECKING:
    from reef_azbatch.driver.container import Container


class Process:
    """It ends in exactly one `Exited` or `LaunchFailed`, or is listed in its container's `Lost`.

    Every method may be called from any thread, and none needs anyone to be reading events.

    Attributes:
        saved: With `save_folder`, a folder with its last copy, if the process's outputs never came.
    """

    def __init__(self, id: str, container: Container, spec: LaunchSpec, max_output: int) -> None:
        self.id = id
        self.container = container
        self.command = spec.command
        self.tag = spec.tag
        self.saved: Path | None = None
        self._spec = spec
        self._post = container.request._post
        self._spool = Spool(max_output)
        self._monitor = Monitor()
        self._outcome: Exited | ReefError | Nothing = Nothing.YET

    def __repr__(self) -> str:
        return f"<Process {self.id}>"

    @property
    def done(self) -> bool:
        return self._outcome is not Nothing.YET

    def wait(self, timeout: float | None = None) -> Exited:
        """Block until the process has ended. `await process` does the same.

        Raises:
            LaunchError: It never started.
            ContainerLost: It went with its container.
            TimeoutError: It is still running, and is left so.
        """
        limit = 0 if timeout == 0 else parse_limit(timeout, "timeout")
        return self._unwrap(self._monitor.wait(lambda: self._outcome, limit))

    def __await__(self) -> Generator[Any, None, Exited]:
        outcome = yield from self._monitor.wait_async(lambda: self._outcome, math.inf).__await__()
        return self._unwrap(outcome)

    def stop(self, grace: float | str | None = None) -> None:
        """Send SIGTERM to the whole process tree, and SIGKILL after `grace` seconds. Returns at once.

        Stopping a process that has ended is harmless.
        """
        seconds = self._spec.grace if grace is None else parse_seconds(grace, "grace", zero=True)
        self._post(StopAsked(self.container.id, self.id, seconds))

    def signal(self, signal: str | signals.Signals) -> None:
        """Send a signal, such as "SIGUSR1", to the process's group. Returns at once."""
        self._post(SignalAsked(self.container.id, self.id, signal_name(signal)))

    def output(self, timeout: float | None = None) -> Feed[Output]:
        """All output from the start, then live until the process ends. For `for` or `async for`.

        Raises TimeoutError when nothing comes for `timeout` seconds. Empty if `on_output` took it.
        """
        return self._spool.read(follow=True, timeout=parse_limit(timeout, "timeout"))

    @property
    def stdout(self) -> bytes:
        """The standard output so far; all of it once the process is done."""
        return self._read("stdout")

    @property
    def stderr(self) -> bytes:
        """The standard error so far; all of it once the process is done."""
        return self._read("stderr")

    def _read(self, stream: str) -> bytes:
        return b"".join(output.data for output in self._spool.read(follow=False) if output.stream == stream)

    def _unwrap(self, outcome: Exited | ReefError | Nothing) -> Exited:
        if isinstance(outcome, Exited):
            return outcome
        if isinstance(outcome, ReefError):
            raise outcome
        raise TimeoutError(f"Process {self.id} is still running.")

    def _end(self, outcome: Exited | ReefError) -> None:
        if self.done:
            return
        with self._monitor.lock:
            self._outcome = outcome
            self._monitor.notify()
        self._spool.close()
        self._spec = replace(self._spec, config=None, files=())  # An unread event may keep this for long.
        if self._spec.channel:
            self._spec.channel.listener.on_closed(outcome)
