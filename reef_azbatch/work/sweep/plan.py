"""What a sweep is to do."""

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reef_azbatch.driver.launch_spec import LaunchOptions, check_environment, check_launch
from reef_azbatch.driver.manager import MAX_CONTAINERS_PER_REQUEST, SizeOptions, check_size
from reef_azbatch.settings import Settings
from reef_azbatch.units import parse_count, parse_limit


@dataclass(frozen=True, kw_only=True)
class Plan:
    command: list[str] | None = None  # None for a Python function.
    each: bool = False  # Whether each item is a file to ship.
    outputs: list[str] = field(default_factory=list)
    outputs_to: str | None = field(default=None, repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    containers: int | None = None
    size: SizeOptions
    retries: int = 0
    timeout: float | None = None


def make_plan(
    settings: Settings,
    *,
    command: list[str] | None = None,
    each: bool = False,
    outputs: Sequence[str] = (),
    outputs_to: str | None = None,
    env: Mapping[str, str] | None,
    containers: int | None,
    cores: int | str,
    memory: int | str | None,
    gpus: int | str,
    retries: int,
    timeout: float | str | None = None,
) -> Plan:
    """Raises BadInput for whatever can be known to be wrong before there is a job."""
    if command is not None:
        options = LaunchOptions(outputs=outputs, outputs_to=outputs_to)
        # Where the outputs end up is checked when that folder is opened.
        check_launch(command, options, settings.replace(results_dir=tempfile.gettempdir()))
    containers, variables = check_containers(containers), check_env(env)
    seconds = parse_limit(timeout, "timeout")
    return Plan(
        command=command,
        each=each,
        outputs=list(outputs),
        outputs_to=outputs_to,
        env=variables,
        containers=containers,
        size=check_size(cores, memory, gpus),
        retries=parse_count(retries, "retries", least=0),
        timeout=None if seconds == math.inf else seconds,
    )


def check_containers(count: int | None) -> int | None:
    if count is None:
        return None
    return parse_count(count, "The number of containers", most=MAX_CONTAINERS_PER_REQUEST)


def check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    check_environment(env)
    return {name: os.fspath(value) for name, value in (env or {}).items()}
