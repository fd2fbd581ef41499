"""`map --detach`, `resume` and `sweeps`, and what `status` and `fetch` do with a sweep's id."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from reef_azbatch.cli.options import parse_variables, with_account
from reef_azbatch.cli.reporting import json_option, print_json, print_table, say
from reef_azbatch.errors import BadInput
from reef_azbatch.settings import Settings
from reef_azbatch.units import counted, parse_count

if TYPE_CHECKING:
    from reef_azbatch.work.sweep.sweep import Progress, Sweep

_COMMAND = re.compile(r"reef-azbatch (status|fetch|resume|logs|cancel|sweeps)\b")


def sweep_named(id: str, settings: Settings) -> "Sweep | None":
    """None for a job's id."""
    from reef_azbatch.work.sweep.store import ID_PREFIX
    from reef_azbatch.work.sweep.sweep import Sweep

    return Sweep(id, settings) if id.startswith(ID_PREFIX) else None


def _settings_file() -> str | None:
    path: str | None = click.get_current_context().params.get("path")
    return path


def _runnable(message: str) -> str:
    """The commands in a message need the account that this one was given."""
    if (path := _settings_file()) is None:
        return message
    return _COMMAND.sub(lambda match: f"{match[0]} --settings {shlex.quote(path)}", message)


def _suggest(message: str) -> None:
    say(_runnable(message))


@contextlib.contextmanager
def _with_own_settings() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(_runnable(str(error))) from None


def announce(id: str) -> None:
    click.echo(id)
    _suggest(
        f"The sweep needs this machine no more. See `reef-azbatch status {id}`, and "
        f"`reef-azbatch fetch {id}` for results."
    )


def print_progress(progress: "Progress", as_json: bool) -> None:
    fields = asdict(progress)
    if as_json:
        print_json(fields)
        return
    message = fields.pop("message")
    print_table([[f"{name}:", str(value)] for name, value in fields.items() if value is not None])
    click.echo(message)
    _advise(progress)


@_with_own_settings()
def fetch_sweep(sweep: "Sweep", to: str | None, *, overwrite: bool, delete: bool, as_json: bool) -> None:
    if overwrite:
        raise BadInput("A sweep's results are never overwritten. Remove an item's folder to fetch it again.")
    progress = sweep.progress()
    if delete and progress.state == "running":
        raise BadInput(
            f"Sweep {sweep.id} is still running, and needs what is in storage. Fetch without --delete, or "
            f"stop it with `reef-azbatch cancel {sweep.id}`."
        )
    if delete and progress.missing:
        raise BadInput(
            f"Sweep {sweep.id} has not finished, and needs what is in storage. Fetch without --delete, or "
            f"give it up with `reef-azbatch sweeps --delete {sweep.id}`."
        )
    fetched = sweep.fetch(to, verify=delete)
    if delete:
        sweep.delete()
    if as_json:
        print_json(asdict(fetched) | {"progress": asdict(progress), "deleted": delete})
        return
    there = f"; {fetched.unchanged:,} already there" if fetched.unchanged else ""
    click.echo(f"Fetched {counted(fetched.new, 'result')} to {fetched.folder}{there}.")
    if progress.state == "running":
        say("The sweep has not finished, so more may come.")
    elif not delete:
        _advise(progress)


def _advise(progress: "Progress") -> None:
    if progress.state in ("stopped", "failed"):
        left = counted(progress.total - progress.done, "item")
        # The option only allows it: a pool that has a managed identity is sent no keys.
        keys = " --send-keys" if Settings.load(_settings_file()).access_key else ""
        _suggest(f"To run the {left} without a good result: reef-azbatch resume{keys} {progress.id}")
        if progress.job_id:
            _suggest(f"For the driver's log: reef-azbatch logs {progress.id}")


@click.command()
@click.option("-n", "count", metavar="N", help="How many containers; by default as at the start.")
@click.option("--env", "variables", metavar="NAME=VALUE", multiple=True, help="Each variable that it had.")
@click.option("--sas", metavar="URL", multiple=True, help="Each Blob URL that had a SAS, with one again.")
@click.option("--allow-env-change", metavar="NAME", multiple=True, help="As for map.")
@click.option("--send-keys", is_flag=True, help="As for submit.")
@with_account
@click.argument("sweep_id", metavar="ID")
@_with_own_settings()
def resume(
    settings: Settings,
    count: str | None,
    variables: tuple[str, ...],
    sas: tuple[str, ...],
    allow_env_change: tuple[str, ...],
    send_keys: bool,
    sweep_id: str,
) -> None:
    """Run a detached sweep's missing and failed items, in a new job."""
    from reef_azbatch.work.sweep.sweep import Sweep

    containers = None if count is None else parse_count(count, "-n")
    progress = Sweep(sweep_id, settings).resume(
        max_workers=containers,
        env=parse_variables(variables),
        sas=sas,
        allow_env_change=allow_env_change,
        send_keys=send_keys,
    )
    if progress.state == "succeeded":
        say("Every item has succeeded, so there is nothing to run.")
    else:
        announce(sweep_id)


@click.command()
@click.option("--delete", "doomed", metavar="ID", help="Remove this sweep and its results from storage.")
@json_option
@with_account
@_with_own_settings()
def sweeps(settings: Settings, doomed: str | None, as_json: bool) -> None:
    """List the account's detached sweeps."""
    from reef_azbatch.work.sweep.sweep import Sweep

    if doomed is not None:
        Sweep(doomed, settings).delete()
        say(f"Deleted sweep {doomed}.")
        return
    found = [asdict(sweep.progress()) for sweep in Sweep.all(settings)]
    if as_json:
        print_json(found)
    elif found:
        columns = ["id", "state", "total", "done", "failed", "job_id"]
        rows = [["-" if sweep[name] is None else str(sweep[name]) for name in columns] for sweep in found]
        print_table([[name.upper() for name in columns], *rows])
    else:
        say("The account has no sweeps.")
