"""`reef-azbatch run`"""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from reef_azbatch.cli.console import Console
from reef_azbatch.cli.options import launch_options, parse_variables, with_settings
from reef_azbatch.cli.reporting import EXIT_BROKEN_PIPE
from reef_azbatch.cli.run_gang import GangOptions, gang_options, run_gang
from reef_azbatch.compute.fleet import Fleet
from reef_azbatch.core.notices import EndReason
from reef_azbatch.driver.events import (
    Allocated,
    AllocationFailed,
    Event,
    EvictionNotice,
    Exited,
    LaunchFailed,
    Lost,
    Waiting,
)
from reef_azbatch.driver.launch_spec import LaunchOptions, check_launch
from reef_azbatch.driver.manager import MAX_CONTAINERS_PER_REQUEST, ResourceManager, check_size
from reef_azbatch.errors import BadInput, JobEnded, ReefError
from reef_azbatch.settings import Settings
from reef_azbatch.units import counted, parse_count


@click.command(context_settings={"allow_interspersed_args": False})
@launch_options
@gang_options
@with_settings
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    settings: Settings,
    count: str | None,
    cores: str,
    memory: str | None,
    gpus: str,
    files: tuple[str, ...],
    outputs: tuple[str, ...],
    outputs_to: str | None,
    variables: tuple[str, ...],
    timeout: str | None,
    command: tuple[str, ...],
    **gang_arguments: Any,
) -> None:
    """Run COMMAND once in each of N containers, with REEF_RANK and REEF_SIZE set.

    No shell reads COMMAND; put -- before it. The exit code is that of the first copy to fail.
    """
    size = None if count is None else parse_count(count, "-n", most=MAX_CONTAINERS_PER_REQUEST)
    each = check_size(cores, memory, gpus)
    terms, env = GangOptions(**gang_arguments), parse_variables(variables)
    manager = ResourceManager(terms.fit(settings), files=files, env=env)
    options = LaunchOptions(outputs=outputs, outputs_to=outputs_to, timeout=timeout)
    if terms.gang:
        _leave(*run_gang(manager, size, each, command, options | LaunchOptions(env=env), terms))
    check_launch(command, options, manager.settings)  # Before there is a job to leave behind.
    with manager:
        if size is None:
            size = manager.capacity(**each) if settings.pool_id else 1
            if not size:
                raise BadInput(
                    f"Pool {settings.pool_id!r} has no nodes now. Say how many containers with -n."
                )
        with Console(size) as console:
            copies = _Copies(size, command, options, console)
            # A container that fails before its copy is launched is replaced; a copy never runs twice.
            fleet = Fleet(manager, size, **each, replace=lambda lost: not lost.processes)
            try:
                copies.follow(fleet)
            finally:
                if copies.unfinished:
                    copies.stop(manager)
            if copies.failed and size > 1:
                console.say(f"{copies.failed} of {size} copies failed.")
    _leave(copies.exit_code, console)


def _leave(exit_code: int, console: Console) -> NoReturn:
    if isinstance(console.write_error, BrokenPipeError):
        raise SystemExit(EXIT_BROKEN_PIPE)
    if console.write_error:
        raise ReefError(f"Could not write the output: {console.write_error.strerror}.")
    raise SystemExit(exit_code)


class _Copies:
    def __init__(self, size: int, command: tuple[str, ...], options: LaunchOptions, console: Console) -> None:
        self._size = size
        self._command = command
        self._options = options
        self._console = console
        self._launched = 0
        self._said: set[str] = set()
        self._stopping = False
        self.unfinished = size
        self.failed = 0
        self.exit_code = 0

    def follow(self, fleet: Fleet) -> None:
        events = fleet.events(timeout=0.2)
        while not self._console.write_error:
            done = self._size - self.unfinished
            running, waiting = self._launched - done, self._size - self._launched
            self._console.progress(done, f"{running} running, {waiting} waiting, {self.failed} failed")
            with contextlib.suppress(TimeoutError):
                if (event := next(events, None)) is None:
                    return
                self._handle(event)
                if isinstance(event, Exited | LaunchFailed):
                    # Through the fleet, which would replace it if it were lost before its `Released`.
                    fleet.release(event.container)

    def stop(self, manager: ResourceManager) -> None:
        """End the job, and still say where the stopped copies' outputs went."""
        self._stopping = True
        self.exit_code = self.exit_code or 1
        if self._launched > self._size - self.unfinished and not self._console.write_error:
            self._console.say("Stopping. Press Ctrl-C again not to wait for the copies and their outputs.")
        manager.close()
        with contextlib.suppress(ReefError):
            for event in manager.events():
                if isinstance(event, Exited):
                    self._handle(event)

    def _handle(self, event: Event) -> None:
        match event:
            case Allocated(container=container):
                rank, self._launched = self._launched, self._launched + 1
                own = LaunchOptions(
                    env={"REEF_RANK": str(rank), "REEF_SIZE": str(self._size)},
                    on_output=partial(self._console.output, rank),
                    output_folder=f"rank-{rank}",
                    tag=rank,
                )
                container.launch(self._command, **self._options | own)
            case Exited(process=process):
                self._on_exit(process.tag, event)
            case LaunchFailed(process=process, error=error):
                self._finish(process.tag, 1)
                self._say_once(str(error))
            case Lost(processes=processes, message=message):
                for process in processes:
                    self._finish(process.tag, 1)
                    self._console.say(f"Rank {process.tag} was lost. {message}")
            case AllocationFailed(error=JobEnded() as error):
                self._say_once(str(error))
            case EvictionNotice(container=container, seconds_left=seconds):
                self._console.say(f"Azure takes node {container.node.id} back in {seconds:.0f} s.")
            case Waiting(count=count, message=message):
                self._console.say(f"Waiting for {counted(count, 'container')}. {message}")

    def _on_exit(self, rank: int, exited: Exited) -> None:
        code = 128 - exited.exit_code if exited.exit_code < 0 else exited.exit_code
        self._finish(rank, 0 if exited.ok else code or 1)
        if (code or exited.reason is not EndReason.FINISHED) and not self._stopping:
            self._console.say(f"Rank {rank} {exited.message}.")
        for error in exited.output_errors:
            self._console.say(f"Rank {rank}: {error}")
        if exited.outputs_url:
            self._console.say(f"Rank {rank}'s outputs are under {exited.outputs_url}")
        if exited.outputs:
            here = Path.cwd()
            shown = (
                exited.outputs.relative_to(here) if exited.outputs.is_relative_to(here) else exited.outputs
            )
            self._console.say(f"Rank {rank}'s outputs are in {shown}")

    def _finish(self, rank: int, code: int) -> None:
        self._console.finish(rank)
        self.unfinished -= 1
        self.failed += bool(code)
        self.exit_code = self.exit_code or code

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._console.say(message)
