"""Checksums of what a command runs on: modules, requirements and the image."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from reef_azbatch.environment.local_files import module_members
from reef_azbatch.protocol import archive
from reef_azbatch.protocol.redaction import redact
from reef_azbatch.settings import Settings
from reef_azbatch.work.sweep import shipped
from reef_azbatch.work.sweep.own_files import OwnOutput

Program = dict[str, dict[str, str]]  # By setting, and then by name.

IMAGE_SETTINGS = ("docker_image", "application_packages")
# In place of the checksum of a file that the map prints to.
OWN_OUTPUT = ""
# Before the name of a file at the top of a project that is neither code nor known to take part in a build.
LOOSE = "./"
_AT_THE_TOP = re.compile(r"local/\d+/[^/]+/[^/]+")
_SOURCE = re.compile(
    r".*\.(py[ix]?|pxd|pth|so|toml|cfg|in|lock|cmake|[ch](c|pp|xx)?|cu|f(90)?|rs)"
    r"|(requirements|constraints).*\.txt|CMakeLists\.txt|Makefile|meson[._].*",
    re.IGNORECASE,
)
# Where `gather` puts a project, a wheel or a folder of wheels. The name of a project's folder may change.
_PLACE = re.compile(r"local/(links-\d+/?|\d+/([^/\s]+/)?)")
_PROJECT = re.compile(r"\./local/[\w./+!-]+")
_PACKAGE = re.compile(r"[a-zA-Z0-9][\w.-]*(?=\s*([\[@=<>~!;]|$))")
_INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--trusted-host")


def describe_program(settings: Settings, skip: Path) -> Program:
    """`skip` is the results folder. Raises SettingsError for what could not be shipped."""
    if settings.in_job:  # The paths in a submitted driver's settings are not on its machine.
        return {}
    return {
        "modules": dict(_of_files(module_members(settings.modules, skip).items())),
        "requirements": _by_name(found for item in settings.requirements for found in _of(item, skip)),
        "docker_image": dict.fromkeys(filter(None, [settings.docker_image]), "used"),
        "application_packages": dict.fromkeys(settings.application_packages, "used"),
    }


def checksums(members: Iterable[shipped.Member]) -> dict[str, str]:
    own = OwnOutput()
    return {
        member.name: OWN_OUTPUT if own.lands_at(member.name) else archive.measure(content)[1]
        for member, content in members
        if content
    }


def _of(requirement: str, skip: Path) -> Iterator[tuple[str, str]]:
    """Its local files, and its lines under a name that can hold no password."""
    from reef_azbatch.environment.requirements import gather  # Most local runs never need it.

    found = gather([requirement], skip)
    yield from _of_files((_name(n), path) for n, path in found.items() if isinstance(path, Path))
    lines = {
        f"{file} {redact(_PROJECT.sub('', line))}"
        for file, text in found.items()
        if isinstance(text, bytes)
        for line in text.decode().splitlines()
        # Where packages come from is not what they are, and an index's token expires.
        if _PROJECT.sub("", line) and not line.startswith(_INDEX_OPTIONS)
    }
    path = re.sub(r"^--?[a-z-]+[\s=]*", "", requirement).strip("\"'")
    package = _PACKAGE.match(requirement)
    name = Path(path).name if os.path.isfile(path) else package[0] if package else "a path or an option"
    yield from ((name, line) for line in lines)


def _name(place: str) -> str:
    name = _PLACE.sub("", place, 1)
    return LOOSE + name if _AT_THE_TOP.fullmatch(place) and not _SOURCE.fullmatch(name) else name


def _of_files(files: Iterable[tuple[str, Path]]) -> Iterator[tuple[str, str]]:
    own = OwnOutput()
    for name, path in files:
        if own.is_at(path):
            yield name, OWN_OUTPUT
        else:
            yield from shipped.checksums(shipped.member_for(name, path)).items()


def _by_name(found: Iterable[tuple[str, str]]) -> dict[str, str]:
    """One checksum for each name, which two projects or many lines may share."""
    parts: dict[str, list[str]] = {}
    for name, part in found:
        parts.setdefault(name, []).append(part)
    joined = {name: "\n".join(sorted(texts)) for name, texts in parts.items()}
    return {
        name: text if text == OWN_OUTPUT else hashlib.sha256(text.encode()).hexdigest()
        for name, text in joined.items()
    }
