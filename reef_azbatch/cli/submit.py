"""`reef-azbatch submit`"""

import click

from reef_azbatch.cli.options import load_settings, parse_variables, results_option, settings_option
from reef_azbatch.cli.reporting import json_option, print_json, print_log, say


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--detach", is_flag=True, help="Print the job's id and return, instead of following.")
@click.option("--file", "files", metavar="PATH", multiple=True, help="A file or folder to ship. Repeatable.")
@click.option(
    "--env", "variables", metavar="NAME=VALUE", multiple=True, help="A variable to set. Repeatable."
)
@click.option(
    "--requirement", "requirements", metavar="R", multiple=True, help="A package to install. Repeatable."
)
@click.option(
    "--send-keys", is_flag=True, help="Send the account's keys to the node, if it has no managed identity."
)
@json_option
@results_option
@settings_option
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def submit(
    results: str | None,
    path: str | None,
    detach: bool,
    files: tuple[str, ...],
    variables: tuple[str, ...],
    requirements: tuple[str, ...],
    send_keys: bool,
    as_json: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run the Python driver SCRIPT in the pool, where it needs this machine no more.

    Prints the job's id, follows the driver's output, and exits with its code. Ctrl-C only stops following.
    """
    from reef_azbatch import jobs

    job = jobs.submit(
        script,
        arguments,
        settings=load_settings(path, results),
        files=files,
        env=parse_variables(variables),
        requirements=requirements,
        send_keys=send_keys,
    )
    if as_json:
        print_json({"id": job.id})
    elif detach:
        click.echo(job.id)
    else:
        say(f"Submitted job {job.id}")  # Stdout is the driver's alone.
    if not detach:
        code = print_log(job, follow=True, as_json=as_json)
        if not code and not as_json:
            say(f"The driver has finished. For its files: reef-azbatch fetch {job.id}")
        raise SystemExit(code)
