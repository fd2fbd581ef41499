"""What has been put into storage for a job's nodes, and how a submitted driver inherits it."""

import asyncio
import hashlib
import json
import os
import secrets
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path

from reef_azbatch.cloud.blobs import Blobs
from reef_azbatch.environment.local_files import check_total, module_members
from reef_azbatch.node.bootstrap.plan import EncryptedFiles, apply_key, read_sealed
from reef_azbatch.settings import Environment, Settings
from reef_azbatch.storage.content import store_input, upload_archive

VARIABLE = "REEF_SHIPMENT"
_SHIM_NEEDS = ("grpcio", "protobuf", "psutil")


@dataclass(frozen=True)
class Shipment:
    """Blobs are named by their SHA-256. Batch may show all of this."""

    python: str
    script: str
    builder: str
    package: str
    shim_pins: list[str]
    gateway_pins: list[str]
    driver_pins: list[str]
    driver_ranges: list[str]
    user_pins: list[str]
    requirements: str | None = None
    modules: str | None = None
    lines: EncryptedFiles | None = None


@dataclass(frozen=True)
class Handover:
    """From `submit` to the driver on a node, which has none of the local paths that its settings name."""

    requirements: str  # Fingerprints of the two settings.
    modules: str
    shipment: Shipment | None
    module_paths: list[str]  # Where nothing is shipped, since the nodes are emulated on this machine.

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def received(cls, settings: Settings) -> "Handover | None":
        if not settings.inherits_environment or VARIABLE not in os.environ:
            return None
        values = json.loads(os.environ[VARIABLE], object_hook=read_sealed)
        return cls(**values | {"shipment": values["shipment"] and Shipment(**values["shipment"])})

    def covers_requirements(self, settings: Environment) -> bool:
        return not settings.requirements or fingerprint(settings.requirements) == self.requirements

    def covers_modules(self, settings: Environment) -> bool:
        return not settings.modules or fingerprint(settings.modules) == self.modules


def fingerprint(items: tuple[str, ...]) -> str:
    return hashlib.sha256(json.dumps(items).encode()).hexdigest()[:16]


def node_script(name: str) -> str:
    """With Unix line endings, whatever a checkout on Windows did to them."""
    return resources.files("reef_azbatch.node.bootstrap").joinpath(name).read_text(encoding="utf-8")


async def ship(settings: Environment, results_dir: Path, blobs: Blobs, handover: Handover | None) -> Shipment:
    """Everything is checked before anything is uploaded."""
    inherited = handover.shipment if handover else None
    requirements, modules = settings.requirements, settings.modules
    if handover and inherited and handover.covers_requirements(settings):
        requirements = ()
    if handover and handover.covers_modules(settings):
        modules = tuple(handover.module_paths)
    module_files = await asyncio.to_thread(module_members, modules, results_dir)
    check_total(module_files, "modules")
    requirement_files = None
    if requirements:
        from reef_azbatch.environment.requirements import gather  # Most local runs never need it.

        requirement_files = await asyncio.to_thread(gather, requirements, results_dir)

    shipment = inherited or await _ship_ours(blobs)
    if requirement_files:
        shipment = await _with_requirements(shipment, requirement_files, blobs)
    if module_files:
        shipment = replace(shipment, modules=await _store_archive(blobs, module_files))
    return shipment


async def _with_requirements(shipment: Shipment, files: dict[str, Path | bytes], blobs: Blobs) -> Shipment:
    """Any part of a URL may be a password, and a blob outlasts its job. So lines with one are sealed."""
    texts = {name: content.decode() for name, content in files.items() if isinstance(content, bytes)}
    lines = None
    if any("://" in text for text in texts.values()):
        plain, key = json.dumps(texts).encode(), secrets.token_hex(32)
        blob = await store_input(blobs, apply_key(key, plain))
        lines = EncryptedFiles(hashlib.sha256(plain).hexdigest(), blob, key)
        files = {name: source for name, source in files.items() if name not in texts}
    return replace(shipment, requirements=await _store_archive(blobs, files), lines=lines)


async def _store_archive(blobs: Blobs, files: Mapping[str, Path | bytes]) -> str:
    return await upload_archive(blobs, None, sorted(files.items()))


async def _ship_ours(blobs: Blobs) -> Shipment:
    from reef_azbatch.environment.this_package import ThisPackage, builder, pin, pins

    package = ThisPackage()
    return Shipment(
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        script=await store_input(blobs, node_script("start.sh").encode()),
        builder=await store_input(blobs, builder()),
        package=await _store_archive(blobs, await asyncio.to_thread(package.wheel)),
        shim_pins=pins(_SHIM_NEEDS),
        gateway_pins=pins((*_SHIM_NEEDS, "asyncssh")),
        driver_pins=pins(package.dependencies),
        driver_ranges=package.ranges,
        user_pins=[found for name in ("cloudpickle", "injector") if (found := pin(name))],
    )
