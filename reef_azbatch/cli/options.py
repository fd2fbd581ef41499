"""Options that several subcommands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

from reef_azbatch.cli.printing import runnable
from reef_azbatch.driver.manager import MAX_CONTAINERS_PER_REQUEST
from reef_azbatch.errors import BadInput
from reef_azbatch.settings import Settings
from reef_azbatch.units import parse_count


def _parse_variables(_context: object, _option: object, assignments: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in assignment for assignment in assignments):
        raise BadInput("--env takes NAME=VALUE.")
    return {name: value for name, _, value in (assignment.partition("=") for assignment in assignments)}


def _parse_containers(_context: object, _option: object, count: str | None) -> int | None:
    return None if count is None else parse_count(count, "-n", most=MAX_CONTAINERS_PER_REQUEST)


# These two are called with their `help`.
count_option = functools.partial(click.option, "-n", "count", metavar="N", callback=_parse_containers)
env_option = functools.partial(
    click.option, "--env", metavar="NAME=VALUE", multiple=True, callback=_parse_variables
)
local_option = click.option(
    "--local", is_flag=True, help="Use the embedded emulator, even if an account is set."
)
settings_option = click.option(
    "--settings", "path", metavar="FILE", help="By default ./reef-azbatch.toml, if it exists."
)
results_option = click.option("--results", metavar="DIR", help="Where outputs go; by default ./reef-results.")
_LAUNCH_OPTIONS = [
    count_option(help="How many containers; by default what an existing pool holds, else 1."),
    click.option("--cores", metavar="C", default="1", help="Cores for each container; by default 1."),
    click.option("--memory", metavar="M", help="Memory for each, such as 4GiB. It is enforced."),
    click.option("--gpus", metavar="G", default="0", help="GPUs for each."),
    click.option(
        "--file", "files", metavar="PATH", multiple=True, help="A file, folder or Blob URL. Repeatable."
    ),
    click.option(
        "--output", "outputs", metavar="GLOB", multiple=True, help="Files to bring back. Repeatable."
    ),
    click.option("--outputs-to", metavar="URL", help="Store those files under this Blob prefix instead."),
    env_option(help="A variable to set. Repeatable."),
    click.option("--timeout", metavar="TIME", help="Stop a process that runs for longer, such as 90s or 2h."),
]


def launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """The containers' number and size, and each process's files, variables and time limit."""
    for option in reversed(_LAUNCH_OPTIONS):
        command = option(command)
    return command


def load_settings(path: str | None, results: str | None = None, *, local: bool = False) -> Settings:
    overrides = {} if results is None else {"results_dir": results}
    return (Settings.local if local else Settings.load)(path, **overrides)


def with_account(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command a `settings` argument, and adds --settings to commands that its errors suggest."""

    @settings_option
    @functools.wraps(command)
    def wrapper(path: str | None, **arguments: Any) -> None:
        try:
            command(settings=Settings.load(path), **arguments)
        except BadInput as error:
            raise BadInput(runnable(str(error))) from None

    return wrapper
