"""The shim's settings, from the environment of its Batch task."""

import base64
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from reef_azbatch.protocol.contract import ShimVariable

T = TypeVar("T")

_REQUIRED = (
    ShimVariable.DRIVER,
    ShimVariable.CERTIFICATE,
    ShimVariable.TOKEN,
    "AZ_BATCH_TASK_ID",
    "AZ_BATCH_NODE_ID",
    "AZ_BATCH_NODE_SHARED_DIR",
)


class Misconfigured(Exception):
    """The shim cannot run with these settings, or on this node."""


@dataclass(frozen=True)
class Config:
    driver: str
    certificate: bytes = field(repr=False)
    token: str = field(repr=False)
    proxy: str = field(repr=False)
    locator: str = field(repr=False)
    connect_timeout: float
    orphan_timeout: float
    task_id: str
    container_id: str
    node_id: str
    task_folder: Path
    shared_folder: Path
    cores: float
    memory: int
    gpus: int
    node_gpus: int

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Config":
        if missing := [name for name in _REQUIRED if not environment.get(name)]:
            raise Misconfigured(
                f"{missing[0]} is not set. A driver starts this program as a Batch task; "
                "to run a command yourself, use `reef-azbatch run`."
            )

        def read(name: str, parse: Callable[[str], T], expected: str, default: str = "") -> T:
            try:
                return parse(environment.get(name) or default)
            except ValueError:
                raise Misconfigured(
                    f"{name} is not {expected}. Use the same version of reef-azbatch on the driver and nodes."
                ) from None

        return cls(
            driver=read(ShimVariable.DRIVER, _address, "of the form host:port"),
            certificate=read(ShimVariable.CERTIFICATE, _certificate, "a PEM certificate in base64"),
            token=read(ShimVariable.TOKEN, _token, "printable ASCII"),
            proxy=environment.get("grpc_proxy", ""),
            locator=environment.get(ShimVariable.LOCATOR, ""),
            connect_timeout=read(ShimVariable.CONNECT_TIMEOUT, _timeout, "a number of seconds", "120"),
            orphan_timeout=read(ShimVariable.ORPHAN_TIMEOUT, _timeout, "a number of seconds", "600"),
            task_id=environment["AZ_BATCH_TASK_ID"],
            container_id=environment.get(ShimVariable.CONTAINER_ID) or environment["AZ_BATCH_TASK_ID"],
            node_id=environment["AZ_BATCH_NODE_ID"],
            task_folder=Path(environment.get("AZ_BATCH_TASK_WORKING_DIR", "")).absolute(),
            shared_folder=Path(environment["AZ_BATCH_NODE_SHARED_DIR"]).absolute(),
            cores=read(ShimVariable.CORES, _amount, "a number of cores", "1"),
            memory=read(ShimVariable.MEMORY, _count, "a number of bytes", "0"),
            gpus=read(ShimVariable.GPUS, _count, "a number of GPUs", "0"),
            node_gpus=read(ShimVariable.NODE_GPUS, _count, "a number of GPUs", "0"),
        )


def _address(text: str) -> str:
    if not re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):\d+", text) or int(text.rpartition(":")[2]) > 65535:
        raise ValueError
    return text


def _certificate(text: str) -> bytes:
    pem = base64.b64decode(text)
    if b"BEGIN CERTIFICATE" not in pem:
        raise ValueError
    return pem


def _token(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError
    return text


def _amount(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError
    return float(text)


def _timeout(text: str) -> float:
    """Zero switches a timeout off."""
    return _amount(text) or math.inf


def _count(text: str) -> int:
    if int(text) < 0:
        raise ValueError
    return int(text)
