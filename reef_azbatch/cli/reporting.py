"""How the commands about jobs print."""

import codecs
import json
import os
import select
import shlex
import sys
from typing import TYPE_CHECKING

import click

from reef_azbatch.errors import ReefError

if TYPE_CHECKING:
    from reef_azbatch.jobs import Job, JobStatus

EXIT_BROKEN_PIPE = 141

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(message: str) -> None:
    click.echo(f"reef-azbatch: {message}", err=True)


def command_line(command: str, *arguments: str) -> str:
    """A command to suggest, for the same account as the one that is running."""
    path = click.get_current_context().params.get("path")
    return shlex.join(["reef-azbatch", command, *(["--settings", path] if path else []), *arguments])


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=str))


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_log(job: "Job", *, follow: bool, as_json: bool) -> int:
    """Copy the driver's two streams to ours, or print JSON lines. Returns the code to exit with."""
    from reef_azbatch.jobs import DriverState

    seen: list[JobStatus] = []
    # A chunk may end inside a character.
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    def on_status(status: "JobStatus") -> None:
        if status.driver is DriverState.WAITING and not (seen and seen[-1].message == status.message):
            say(status.message)
        seen[:] = [status]

    try:
        for chunk in job.logs(follow=follow, on_status=on_status):
            if as_json:
                print_json({"stream": chunk.stream, "text": decoders[chunk.stream].decode(chunk.data)})
            else:
                write_bytes(getattr(sys, chunk.stream).fileno(), chunk.data)
    except BrokenPipeError:
        return EXIT_BROKEN_PIPE
    except OSError as error:
        raise ReefError(f"Could not write the output: {error.strerror}.") from None
    except (KeyboardInterrupt, SystemExit, ReefError) as error:
        if follow and (seen or not isinstance(error, ReefError)):
            say(
                "Stopped following; the job is not affected. To follow again: "
                + command_line("logs", "-f", job.id)
            )
            say(f"To end it: {command_line('cancel', job.id)}")
        raise
    status = seen[0]
    if as_json:
        print_json({"status": status.as_json()})
    elif status.driver in (DriverState.FAILED, DriverState.CANCELLED):
        say(status.message)
    if not follow or status.ok:
        return 0
    code = status.exit_code or 1
    return 128 - code if code < 0 else code


def write_bytes(descriptor: int, data: bytes) -> None:
    # Past Python's buffers, which would complain about a closed pipe once more at exit.
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
