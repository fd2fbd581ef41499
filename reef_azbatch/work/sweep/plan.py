"""What a sweep is to do."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from reef_azbatch.driver.launch_spec import check_environment
from reef_azbatch.driver.manager import SizeOptions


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


def check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    check_environment(env)
    return {name: os.fspath(value) for name, value in (env or {}).items()}
