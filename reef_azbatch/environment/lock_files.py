"""Reads what a project declares, and the versions in its `uv.lock` or `pylock.toml`."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from reef_azbatch.environment.installed import Packages, names_of, parse_requirements
from reef_azbatch.errors import SettingsError
from reef_azbatch.settings.parsers import read_toml

_PYPI = "pypi.org"


@dataclass(frozen=True)
class Declared:
    """From a `pyproject.toml`."""

    name: str
    needs: list[Requirement]

    @classmethod
    def of(cls, folder: Path | None) -> "Declared":
        is_there = folder and (folder / "pyproject.toml").is_file()
        table = _read(folder / "pyproject.toml").get("project", {}) if folder and is_there else {}
        return cls(
            canonicalize_name(table.get("name", "")), list(parse_requirements(table.get("dependencies", ())))
        )


@dataclass(frozen=True)
class Locked:
    name: str
    version: Version | None
    marker: str
    index: str | None = None
    url: str | None = None
    path: Path | None = None  # Of a project or a wheel.


@dataclass(frozen=True)
class Lock:
    file: Path
    packages: list[Locked]

    @classmethod
    def of(cls, folder: Path) -> "Lock | None":
        """A member of a uv workspace has its lock further up."""
        for file in (folder / "uv.lock", folder / "pylock.toml", *(up / "uv.lock" for up in folder.parents)):
            if file.is_file():
                lock = cls._parse(file)
                if file.parent == folder or any(each.path == folder for each in lock.packages):
                    return lock
        return None

    @classmethod
    def _parse(cls, file: Path) -> "Lock":
        table = _read(file)
        read, key = (_from_uv, "package") if file.name == "uv.lock" else (_from_pylock, "packages")
        try:
            return cls(file, [read(entry, file.parent) for entry in table.get(key, ())])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise SettingsError(
                f"{file} is not a lock file that can be read ({error!r}). Lock again."
            ) from None

    @property
    def names(self) -> set[str]:
        return {each.name for each in self.packages}

    @property
    def indexes(self) -> list[str]:
        """Those other than PyPI."""
        urls = (each.index for each in self.packages if each.index and "://" in each.index)
        return [url for url in dict.fromkeys(urls) if url[:4] == "http" and urlsplit(url).hostname != _PYPI]

    def constraints(self, project: Path, skipping: Container[str]) -> Iterator[str]:
        for each in (each for each in self.packages if each.name not in skipping):
            marker = f" ; {each.marker}" if each.marker else ""
            if each.url or (each.path and not project.is_relative_to(each.path)):
                yield f"{each.name} @ {each.url or each.path}{marker}"
            elif each.version and not each.path:
                yield f"{each.name}=={each.version}{marker}"

    def against_project(self, declared: Declared) -> str | None:
        """How it fails to match, if it does."""
        for need in declared.needs:
            versions = self._versions(name := canonicalize_name(need.name))
            if name not in self.names and name in names_of([need], {}):
                return f"pyproject.toml needs {need.name}, which it lacks"
            if versions and not need.marker and not any(_allows(need.specifier, each) for each in versions):
                return f"pyproject.toml needs {need}, and it has {versions[0]}"
        return None

    def against_driver(self, declared: Declared, packages: Packages) -> str | None:
        for name in sorted(names_of(declared.needs, {}) - packages.keys()):
            return f"{name} is not installed"
        for name, package in sorted(packages.items()):
            versions = self._versions(name)
            if versions and not package.origin and package.version.public not in [v.public for v in versions]:
                return f"it has {name} {versions[0]}, and {package.version} is installed"
        return self.against_project(declared)

    def _versions(self, name: str) -> list[Version]:
        return [
            each.version for each in self.packages if each.name == name and each.version and not each.path
        ]


def _allows(specifier: SpecifierSet, version: Version) -> bool:
    return specifier.contains(version, prereleases=True)


def _read(file: Path) -> dict[str, Any]:
    try:
        return read_toml(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise SettingsError(
            f'{file} is not valid TOML: {error}. Correct it, or set project = "off" and name requirements.'
        ) from None


def _from_uv(entry: dict[str, Any], folder: Path) -> Locked:
    source = entry["source"]
    url, subdirectory = source.get("url"), source.get("subdirectory")
    if "git" in source:
        parts = urlsplit(source["git"])
        url = f"git+{parts._replace(query='', fragment='').geturl()}@{parts.fragment}"
        subdirectory = parse_qs(parts.query).get("subdirectory", [None])[0]
    path = next(
        (source[kind] for kind in ("editable", "directory", "path", "virtual") if kind in source), None
    )
    marker = " or ".join(f"({each})" for each in entry.get("resolution-markers", ()))
    return _locked(entry, marker, source.get("registry"), url, subdirectory, path and folder / path)


def _from_pylock(entry: dict[str, Any], folder: Path) -> Locked:
    source = entry.get("vcs") or entry.get("archive") or entry.get("directory") or {}
    url = source.get("url")
    if url and "vcs" in entry:
        url = f"{source['type']}+{url}@{source['commit-id']}"
    marker = entry.get("marker", "")
    if "extras" in marker or "dependency_groups" in marker:  # Only a lock file knows these.
        marker = ""
    path = folder / source["path"] if "path" in source and not url else None
    return _locked(entry, marker, entry.get("index"), url, source.get("subdirectory"), path)


def _locked(
    entry: dict[str, Any],
    marker: str,
    index: str | None,
    url: str | None,
    inside: str | None,
    path: Path | None,
) -> Locked:
    version = Version(entry["version"]) if "version" in entry else None
    url = f"{url}#subdirectory={inside}" if url and inside else url
    return Locked(
        canonicalize_name(entry["name"]), version, marker, index, url, path.resolve() if path else None
    )
