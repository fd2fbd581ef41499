"""`reef-azbatch clean`"""

from dataclasses import asdict

import click

from reef_azbatch.cli.options import with_account
from reef_azbatch.cli.reporting import command_line, json_option, print_json
from reef_azbatch.settings import Settings


@click.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@json_option
@with_account
def clean(settings: Settings, dry_run: bool, as_json: bool) -> None:
    """Remove the jobs, pools and stale inputs of dead drivers.

    Nothing live or foreign is touched, nor named pools, uncollected results or job records. The live
    jobs are named, each with the command that cancels it.
    """
    from reef_azbatch import jobs

    removals = jobs.clean(settings, dry_run=dry_run)
    left = [(job, command_line("cancel", job.id)) for job in removals.left]
    if as_json:
        entries = [
            {"kind": "left", "name": job.id, "reason": job.reason, "error": None}
            | {"state": job.state.value, "cancel": cancel}
            for job, cancel in left
        ]
        print_json([*map(asdict, removals), *entries])
    else:
        if not removals:
            click.echo("There is nothing to remove.")
        for item in removals:
            verb = "Could not remove" if item.error else "Would remove" if dry_run else "Removed"
            click.echo(f"{verb} {item.kind} {item.name}. {item.error or item.reason}")
        for job, cancel in left:
            why = (
                "It may be billing. Its driver is alive, or died only minutes ago."
                if job.state is jobs.State.LIVE
                else f"It may be billing. {job.reason}"
            )
            click.echo(f"Left {job.state.value} job {job.id}. {why} To end it: {cancel}")
    raise SystemExit(1 if any(removal.error for removal in removals) else 0)
