"""`reef-azbatch report`"""

import contextlib
from pathlib import Path

import click

from reef_azbatch.cli.options import settings_option
from reef_azbatch.cli.reporting import say
from reef_azbatch.errors import BadInput
from reef_azbatch.settings import Settings


@click.command()
@click.option(
    "-o", "--output", metavar="FILE", default="reef-report.html", help="By default reef-report.html."
)
@settings_option
@click.argument("name", metavar="[JOB_ID | PATH]", required=False)
def report(output: str, path: str | None, name: str | None) -> None:
    """Show where a run's time went, as one HTML page. By default it takes the latest journal."""
    from reef_azbatch.driver.journal_format import SUFFIX
    from reef_azbatch.report.page import notices, write_page
    from reef_azbatch.report.reader import find_journal, other_journals, read_journal

    journal, page = find_journal(name, Settings.local(path)), Path(output)
    with contextlib.suppress(OSError):  # Reading and writing say what is wrong.
        if page.samefile(journal):
            raise BadInput(f"{page} is the journal itself. Choose another file with -o.")
    if page.name.endswith(SUFFIX):
        raise BadInput(f"{page} is a journal's name, and -o names the page to write. To read it, drop -o.")
    run = read_journal(journal)
    write_page(run, page)
    for notice in notices(run):
        say(notice)
    if others := other_journals(journal, run.job):
        say(f"The page leaves out this job's other journals: {', '.join(map(str, others))}")
    click.echo(f"Wrote {page}, from {journal}.")
