"""`reef-azbatch check`"""

from dataclasses import asdict
from functools import partial

import click

from reef_azbatch.cli.options import local_option, settings_option
from reef_azbatch.cli.reporting import json_option, print_json, say
from reef_azbatch.settings import Settings


@click.command()
@json_option
@local_option
@settings_option
def check(as_json: bool, local: bool, path: str | None) -> None:
    """Try the settings, credentials, storage, pool, network and one real container."""
    say("The last step runs one real container, which on Azure costs a few node-minutes.")
    from reef_azbatch import jobs

    def show(step: jobs.Step) -> None:
        click.echo(f"{step.result:8}{step.name:13}{step.detail}", err=as_json)
        if step.remedy:
            click.echo(f"{'':8}{'remedy':13}{step.remedy}", err=as_json)

    load = partial(Settings.local if local else Settings.load, path)
    steps = jobs.check(load, on_step=show, on_progress=lambda why: say(f"Waiting for the container. {why}"))
    if as_json:
        print_json([asdict(step) for step in steps])
    raise SystemExit(0 if all(step.ok for step in steps) else 1)
