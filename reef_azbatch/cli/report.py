"""`reef-azbatch report`"""

import contextlib
import sys
from pathlib import Path

import click

from reef_azbatch.cli.options import settings_option
from reef_azbatch.cli.printing import say, write_bytes, write_failure
from reef_azbatch.errors import BadInput
from reef_azbatch.settings import Settings


@click.command()
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="reef-report.html",
    help="By default reef-report.html; - for stdout.",
)
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is not an earlier page.")
@settings_option
@click.argument("name", metavar="[JOB_ID | SWEEP_ID | PATH]", required=False)
def report(output: str, overwrite: bool, path: str | None, name: str | None) -> None:
    """Show where a run's time went, as one HTML page. By default it takes the latest journal."""
    from reef_azbatch.journal.page import notices, render, write_page
    from reef_azbatch.journal.reader import find_journal, other_journals, read_journal
    from reef_azbatch.journal.records import SUFFIX

    journal, page = find_journal(name, Settings.local(path)), Path(output)
    with contextlib.suppress(OSError):  # Reading and writing say what is wrong.
        if output != "-" and page.samefile(journal):
            raise BadInput(f"{page} is the journal itself. Choose another file with -o.")
    if page.name.endswith(SUFFIX):
        raise BadInput(f"{page} is a journal's name, and -o names the page to write. To read it, drop -o.")
    run = read_journal(journal)
    content = render(run).encode(errors="replace")
    if output == "-":
        try:
            write_bytes(sys.stdout.fileno(), content)
        except OSError as error:
            raise write_failure(error, "the page") from None
    else:
        write_page(content, page, overwrite=overwrite)
    for notice in notices(run):
        say(notice)
    if others := other_journals(journal, run.job):
        say(f"The page leaves out the other journals: {', '.join(map(str, others))}")
    if output != "-":
        click.echo(f"Wrote {page}, from {journal}.")
