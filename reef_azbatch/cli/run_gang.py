"""`reef-azbatch run --gang`"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click

from reef_azbatch.cli.console import Console
from reef_azbatch.compute import wait_notices
from reef_azbatch.compute.gang import Gang, GangRestarting, GangStarted, check_gang_launch
from reef_azbatch.driver.events import Event, EvictionNotice, Exited, Lost, Waiting
from reef_azbatch.driver.launch_spec import LaunchOptions
from reef_azbatch.driver.manager import ResourceManager, SizeOptions
from reef_azbatch.errors import BadInput, GangFailed, ReefError
from reef_azbatch.settings import Settings
from reef_azbatch.units import parse_count

_OPTIONS = [
    click.option("--gang", is_flag=True, help="Start -n copies together, as ranks of torch.distributed."),
    click.option("--distinct-nodes", is_flag=True, help="With --gang: one rank a node."),
    click.option("--restarts", metavar="K", help="With --gang: form it again up to K times; by default 0."),
    click.option("--checkpoint", metavar="DIR", help="With --gang: a folder that is carried over restarts."),
    click.option("--resume-from", metavar="DIR", help="With --checkpoint: a folder here to fill it from."),
]


def gang_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class GangOptions:
    gang: bool
    distinct_nodes: bool
    restarts: str | None
    checkpoint: str | None
    resume_from: str | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value not in (None, False) and not self.gang:
                raise BadInput(f"--{name.replace('_', '-')} is for gangs. Add --gang.")

    def fit(self, settings: Settings) -> Settings:
        """A pool that the settings describe gets what a gang needs, unless they forbid it."""
        return settings.with_connected_nodes() if self.gang else settings


def run_gang(
    manager: ResourceManager,
    size: int | None,
    each: SizeOptions,
    command: tuple[str, ...],
    options: LaunchOptions,
    terms: GangOptions,
) -> tuple[int, Console]:
    """Returns the exit code, and the closed console."""
    restarts = parse_count(terms.restarts or 0, "--restarts", least=0)
    if size is None:
        raise BadInput("Say how many ranks the gang has, with -n.")
    # Before there is a job to leave behind.
    check_gang_launch(command, options, terms.checkpoint, terms.resume_from, manager.settings)
    with manager, Console(size) as console:
        gang = Gang(
            manager,
            size,
            command,
            **each,
            distinct_nodes=terms.distinct_nodes,
            restarts=restarts,
            checkpoint=terms.checkpoint,
            resume_from=terms.resume_from,
            on_rank_output=console.output,
            **options | LaunchOptions(output_folder="rank"),
        )
        said = ""
        try:
            _follow(gang, size, restarts, console)
        except GangFailed as failure:
            console.say(said := str(failure))
            code = failure.exited.exit_code if failure.exited else 1
            return 128 - code if code < 0 else code or 1, console
        finally:
            if not gang.done:
                _stop(gang, manager, console)
            _tell_outputs(gang, console, said)
    return 0, console


def _follow(gang: Gang, size: int, restarts: int, console: Console) -> None:
    events, status = gang.events(timeout=0.2), "forming"
    while not gang.done and not console.write_error:
        console.progress(len(gang.exits), status)
        with contextlib.suppress(TimeoutError):
            event: Event | None = next(events, None)
            match event:
                case GangStarted(master=master):
                    status = "running"
                    console.say(f"A gang of {size} has formed, with rank 0 at {master}.")
                case GangRestarting(restart=restart, message=message):
                    status = "forming again"
                    console.say(f"{message} Restart {restart} of {restarts}.")
                case Exited(container=container) | Lost(container=container):
                    console.finish(container.rank or 0)
                case EvictionNotice(container=container, seconds_left=seconds):
                    console.say(f"Azure takes node {container.node.id} back in {seconds:.0f} s.")
                case Waiting():
                    console.say(wait_notices.describe(event))


def _stop(gang: Gang, manager: ResourceManager, console: Console) -> None:
    """End the job, and still put the checkpoint together."""
    if not console.write_error:
        console.say("Stopping. Press Ctrl-C again not to wait for the ranks and their outputs.")
    gang.stop()
    manager.close()
    with contextlib.suppress(ReefError):
        gang.wait()


def _tell_outputs(gang: Gang, console: Console, said: str) -> None:
    for error in gang.output_errors:
        if error not in said:
            console.say(error)
    for exited in gang.exits:
        rank = exited.process.tag
        console.finish(rank)
        if exited.outputs_url:
            console.say(f"Rank {rank}'s outputs are under {exited.outputs_url}")
        if exited.outputs:
            console.say(f"Rank {rank}'s outputs are in {_shown(exited.outputs)}")
    if gang.checkpoint:
        console.say(f"The checkpoint is in {_shown(gang.checkpoint)}")


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
