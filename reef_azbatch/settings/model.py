"""Every setting, its default, and the rules between settings."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from reef_azbatch.errors import SettingsError
from reef_azbatch.settings import sources
from reef_azbatch.settings.parsers import (
    is_loopback,
    one_of,
    parse_address,
    parse_batch_id,
    parse_credential,
    parse_endpoint,
    parse_flag,
    parse_key,
    parse_list,
    parse_packages,
    parse_path,
    parse_script,
    parse_source,
    parse_subnet_id,
    parse_switched_path,
    parse_text,
)
from reef_azbatch.units import GIB, parse_count, parse_limit, parse_seconds, parse_size

# The two containers that the library makes in the storage account.
INPUTS_CONTAINER, OUTPUTS_CONTAINER = "reef-inputs", "reef-outputs"
# These describe a new pool, so they cannot go with `pool_id`.
_POOL_DESCRIPTION = (
    "vm_size",
    "max_nodes",
    "spot",
    "inter_node",
    "pool_name",
    "subnet_id",
    "image",
    "start_task",
    "gateway_source",
)


def _setting(
    default: Any, parse: Callable[[Any, str], Any], *, secret: bool = False, remote: bool = False
) -> Any:
    """`remote` settings mean nothing without the account, so `Settings.local` leaves them out."""
    return field(default=default, repr=not secret, metadata={"parse": parse, "remote": remote})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a driver reaches Batch, and how patient it is. docs/settings.md describes each field.

    The constructor reads neither the environment nor a file; `load` and `local` do.
    Sizes may be given as text ("4GiB"), and so may times ("10m", "off").
    """

    endpoint: str | None = _setting(None, parse_endpoint, remote=True)
    account: str | None = _setting(None, parse_text, remote=True)
    access_key: str | None = _setting(None, parse_key, secret=True, remote=True)
    storage_connection_string: str | None = _setting(None, parse_text, secret=True, remote=True)
    entra: bool = _setting(False, parse_flag, remote=True)
    credential: Any = _setting(None, parse_credential, secret=True, remote=True)
    managed_identity: str | None = _setting(None, parse_text, remote=True)
    storage_url: str | None = _setting(None, parse_endpoint, remote=True)
    ca_file: Path | None = _setting(None, parse_path, remote=True)

    pool_id: str | None = _setting(None, parse_batch_id, remote=True)
    vm_size: str | None = _setting(None, parse_text)
    max_nodes: int | None = _setting(None, parse_count)
    spot: bool | None = _setting(None, parse_flag)
    inter_node: bool | None = _setting(None, parse_flag)
    pool_name: str | None = _setting(None, parse_batch_id, remote=True)
    subnet_id: str | None = _setting(None, parse_subnet_id, remote=True)
    image: str | None = _setting(None, parse_text, remote=True)
    start_task: str | None = _setting(None, parse_script, secret=True, remote=True)
    node_cores: int | None = _setting(None, partial(parse_count, most=4096))
    node_memory: int | None = _setting(None, parse_size)
    node_gpus: int | None = _setting(None, partial(parse_count, least=0, most=64))

    docker_image: str | None = _setting(None, parse_text, remote=True)
    docker_options: str | None = _setting(None, parse_text, remote=True)
    docker_username: str | None = _setting(None, parse_text, remote=True)
    docker_password: str | None = _setting(None, parse_text, secret=True, remote=True)
    docker_identity: str | None = _setting(None, parse_text, remote=True)
    application_packages: tuple[str, ...] = _setting((), parse_packages, remote=True)
    user: str | None = _setting(None, parse_text, remote=True)
    preparation_command: str | None = _setting(None, parse_script, secret=True, remote=True)
    release_command: str | None = _setting(None, parse_script, secret=True, remote=True)

    # A requirement may hold the password of a private index.
    requirements: tuple[str, ...] = _setting((), parse_list, secret=True)
    modules: tuple[str, ...] = _setting((), parse_list)
    bootstrap: bool | None = _setting(None, parse_flag)
    node_python: str | None = _setting(None, parse_text, remote=True)

    route: str = _setting("auto", one_of("auto", "direct", "gateway"), remote=True)
    bind_address: str | None = _setting(None, parse_address, remote=True)
    advertise_address: str | None = _setting(None, parse_address, remote=True)
    gateway_source: str | None = _setting(None, parse_source, remote=True)
    shim_command: str | None = _setting(None, parse_text, remote=True)
    in_job: str | None = _setting(None, parse_batch_id, remote=True)

    results_dir: Path = _setting(Path("reef-results"), parse_path)
    journal: Path | bool = _setting(True, parse_switched_path)
    max_output: int = _setting(1 * GIB, parse_size)
    cache_size: int = _setting(10 * GIB, parse_size)

    allocation_timeout: float = _setting(1800.0, parse_limit)
    idle_timeout: float = _setting(600.0, parse_limit)
    node_idle_timeout: float = _setting(120.0, parse_limit)
    # Batch tells its time only to the second, and a renewal comes half a second after the last.
    lease: float = _setting(1800.0, partial(parse_limit, least=2))
    orphan_timeout: float = _setting(600.0, parse_seconds)
    poll_interval: float = _setting(5.0, partial(parse_seconds, least=0.05))
    heartbeat_interval: float = _setting(15.0, partial(parse_seconds, least=0.1))
    shim_timeout: float = _setting(45.0, parse_seconds)
    connect_timeout: float = _setting(60.0, partial(parse_seconds, least=1))
    startup_timeout: float = _setting(600.0, partial(parse_seconds, least=1))
    service_timeout: float = _setting(30.0, parse_seconds)
    stop_grace: float = _setting(10.0, partial(parse_seconds, zero=True))
    task_retention: float = _setting(3600.0, partial(parse_seconds, least=1))

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                parsed = sources.parse(_PARSERS, setting.name, value, f"Setting {setting.name}")
                object.__setattr__(self, setting.name, parsed)
        sources.remember_keys(self.access_key, self.storage_connection_string)
        self._check_account()
        self._check_pool()
        if not 2 * self.heartbeat_interval <= self.shim_timeout <= self.orphan_timeout:
            raise SettingsError(
                f"shim_timeout ({self.shim_timeout:g} s) must be at least {2 * self.heartbeat_interval:g} s, "
                f"twice heartbeat_interval, and at most orphan_timeout ({self.orphan_timeout:g} s)."
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, **overrides: Any) -> "Settings":
        """Read `path` (by default ./reef-azbatch.toml, if it exists), the environment, then `overrides`."""
        return cls._gather(path, overrides, skip=())

    @classmethod
    def local(cls, path: str | os.PathLike[str] | None = None, **overrides: Any) -> "Settings":
        """As `load`, but for the embedded emulator, whatever account the file or environment names."""
        return cls._gather(
            path, overrides, skip=[item.name for item in fields(cls) if item.metadata["remote"]]
        )

    @classmethod
    def _gather(
        cls, path: str | os.PathLike[str] | None, overrides: dict[str, Any], skip: Iterable[str]
    ) -> "Settings":
        in_file = sources.from_file(_PARSERS, path, set(skip))
        found = in_file | sources.from_environment(_PARSERS, set(skip))
        if path is not None and "in_job" in found:
            # The variables stand for the submitter's settings, and must not hide that a file asks for more.
            fixed = ("pool_id", "lease", "preparation_command", "release_command", *_POOL_DESCRIPTION)
            found |= {name: in_file[name] for name in fixed if name in in_file}
        return cls(**found | sources.from_arguments(_PARSERS, overrides))

    def replace(self, **changes: Any) -> "Settings":
        """A copy with some settings changed."""
        return replace(self, **sources.from_arguments(_PARSERS, changes))

    def with_account(self, variables: Mapping[str, str]) -> "Settings":
        """A copy for the account that these four environment variables name."""
        return self.replace(
            **{name: variables[variable] for name, variable in sources.ACCOUNT_VARIABLES.items()}
        )

    def with_connected_nodes(self) -> "Settings":
        """A copy in which a pool that is yet to be made has `inter_node` on, unless that was turned off."""
        undecided = self.inter_node is None and not self.pool_id and not self.in_job
        return self.replace(inter_node=True) if undecided else self

    def to_environment(self) -> dict[str, str]:
        """The variables that give another process these settings, keys and all, but for `credential`."""
        return {
            sources.variable_of(item.name): _as_text(value)
            for item in fields(self)
            if (value := getattr(self, item.name)) != item.default and item.name != "credential"
        }

    @property
    def embedded(self) -> bool:
        """Whether no account is named, so that the embedded emulator serves."""
        return self.endpoint is None

    @property
    def on_loopback(self) -> bool:
        """Whether the nodes are emulated on this machine."""
        return self.endpoint is None or is_loopback(urlsplit(self.endpoint).hostname or "")

    @property
    def wants_spot(self) -> bool:
        """Emulated nodes are spot unless told otherwise, so that evictions can be rehearsed on them."""
        return self.on_loopback if self.spot is None else self.spot

    @property
    def uses_entra(self) -> bool:
        return self.entra or self.credential is not None or self.managed_identity is not None

    def _check_account(self) -> None:
        needed = ["endpoint", "storage_url"] if self.uses_entra else list(sources.ACCOUNT_VARIABLES)
        if self.storage_connection_string and "storage_url" in needed:
            needed.remove("storage_url")
        missing = [name for name in needed if getattr(self, name) is None]
        naming = (
            *sources.ACCOUNT_VARIABLES,
            "entra",
            "credential",
            "managed_identity",
            "storage_url",
            "pool_id",
        )
        if missing and (given := self._given(naming)):
            or_entra = " (or entra = true, to sign in without keys)" if "access_key" in missing else ""
            raise SettingsError(
                f"Half an account is named: there is {_with_variables(given)}, but no "
                f"{_with_variables(missing)}. Set the rest{or_entra}, or run on this machine with "
                "--local or Settings.local()."
            )
        if self.ca_file and not self.ca_file.is_file():
            raise SettingsError(f"The setting ca_file names {self.ca_file}, which is not a file.")

    def _check_pool(self) -> None:
        if self.pool_id and (described := self._given(_POOL_DESCRIPTION)):
            raise SettingsError(
                f"pool_id names an existing pool, which is never changed, but {', '.join(described)} would "
                "describe a new one. Keep one or the other."
            )
        if not self.on_loopback and not self.pool_id and not (self.vm_size and self.max_nodes):
            raise SettingsError(
                f"No pool is chosen. Name an existing one with {_with_variables(['pool_id'])}, or set both "
                "vm_size and max_nodes for a pool that comes and goes with the job."
            )
        if self.subnet_id and not self.uses_entra:
            raise SettingsError(
                "Batch puts a pool in a subnet only for a caller with a token. Set entra = true."
            )
        docker = self._given(("docker_options", "docker_username", "docker_password", "docker_identity"))
        if docker and not self.docker_image:
            raise SettingsError(f"{docker[0]} is set, but docker_image is not. Name the image.")
        if bool(self.docker_username) != bool(self.docker_password):
            raise SettingsError("docker_username and docker_password go together. Set both, or neither.")

    def _given(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if getattr(self, name)]


_PARSERS = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}


def _with_variables(names: Iterable[str]) -> str:
    return ", ".join(f"{name} ({sources.variable_of(name)})" for name in names)


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return json.dumps(value, ensure_ascii=False)
    return "off" if value == math.inf else str(value)
