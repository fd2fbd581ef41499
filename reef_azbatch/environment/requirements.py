"""Turns the setting `requirements` into two files for uv, with every local path that they name."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from reef_azbatch.environment.local_files import Contents, Members, check_total, folder_members
from reef_azbatch.environment.lock_files import Declared, Lock
from reef_azbatch.environment.this_package import NAME, ROOT, is_checkout
from reef_azbatch.errors import SettingsError
from reef_azbatch.node.bootstrap.plan import CONSTRAINTS_FILE, LOCKED_FILE, REQUIREMENTS_FILE
from reef_azbatch.protocol.redaction import redact
from reef_azbatch.storage.folder_contents import Walker, is_left_out
from reef_azbatch.storage.git_ignore import is_project

_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
# Valid as the names of packages, but never meant so.
_FILE_ENDINGS = (*_ARCHIVES, ".txt", ".in", ".toml", ".lock", ".yml", ".yaml")
_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-f": "--find-links"}
_SHORT |= {"-i": "--index-url"}
_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")
_VALUED = (*_SHORT.values(), "--extra-index-url", "--only-binary", "--no-binary", "--trusted-host")
_OPTION = re.compile(r"""(--[\w-]+|-\w)[\s=]*("[^"]*"|'[^']*'|(?!-).*?(?=\s+--?[a-z]|$)|)\s*""")
_LINE = re.compile(
    r"(?P<name>[\w.-]+\s*(?:\[[^\]]*\])?\s*@\s*)?(?P<target>.*?)(?P<extras>\[[^\]]*\])?"
    r"(?P<marker>\s*;.*?)?(?P<options>\s+--[a-z].*)?"
)
_REMOTE = re.compile(r"(?!file:)[a-z][a-z0-9+]+://", re.IGNORECASE)


@dataclass(frozen=True)
class _Origin:
    """Where a line was written."""

    files: tuple[Path, ...] = ()  # Each includes the next. None at all for an item of the setting.
    number: int = 0
    into: str = REQUIREMENTS_FILE

    @property
    def folder(self) -> Path:
        return self.files[-1].parent if self.files else Path.cwd()

    def error(self, text: str, problem: str) -> SettingsError:
        line = f"Line {self.number} of " if self.number else ""
        where = f"{line}{self.files[-1]}" if self.files else "The setting requirements"
        return SettingsError(f"{where} has {redact(text)[:200]!r}, {problem}")


def gather(items: Iterable[str], results_dir: Path) -> Contents:
    return Collector(results_dir).collect(items)


class Collector:
    """A lock file's own addresses on the host of `index_url` are not used: they lack its password."""

    def __init__(self, results_dir: Path, index_url: str | None = None) -> None:
        self.lines: dict[str, list[str]] = {REQUIREMENTS_FILE: [], CONSTRAINTS_FILE: []}
        self.members: Members = {}
        self.locks: list[Lock] = []
        self._shipped: dict[Path, str] = {}
        self._index_host = urlsplit(index_url or "").hostname
        self.walker = Walker(results_dir)

    @property
    def projects(self) -> list[Path]:
        return [path for path in self._shipped if path.is_dir()]

    def collect(self, items: Iterable[str], *, follow_locks: bool = True) -> Contents:
        """The contents of the archive. Raises SettingsError for what could never install."""
        for item in items:
            self.add(expand_variables(item), _Origin())
        for project in self.projects if follow_locks else ():
            if (lock := Lock.of(project)) and lock not in self.locks:
                if problem := lock.against_project(Declared.of(project)):
                    raise SettingsError(
                        f"{lock.file} is out of date: {problem}. Lock again, as `uv lock` does."
                    )
                self.follow(lock, project)
        check_total(self.members, "requirements")
        self.walker.report("If the project needs one, build a wheel and name that in requirements.")
        texts = {name: "".join(f"{line}\n" for line in lines).encode() for name, lines in self.lines.items()}
        return {**self.members, **texts, **({LOCKED_FILE: b""} if self.locks else {})}

    def follow(self, lock: Lock, project: Path, skipping: Container[str] = ()) -> None:
        self.locks.append(lock)
        for url in lock.indexes:
            if urlsplit(url).hostname != self._index_host:
                self.lines[REQUIREMENTS_FILE].append(f"--extra-index-url {url}")
        for line in lock.constraints(project, skipping):
            self.add(line, _Origin((lock.file,), 0, CONSTRAINTS_FILE))

    def add(self, line: str, origin: _Origin) -> None:
        if not line.startswith("-"):
            self._add_requirement(line, origin)
            return
        position = 0
        while position < len(line):
            if not (match := _OPTION.match(line, position)):
                raise origin.error(line, "which is not an option of a requirements file. Correct it.")
            self._add_option(_SHORT.get(match[1], match[1]), match[2].strip("\"'"), origin)
            position = match.end()

    def _add_option(self, option: str, value: str, origin: _Origin) -> None:
        if option not in (*_FLAGS, *_VALUED):
            raise origin.error(option, "an option that nodes do not support. Remove it.")
        if bool(value) != (option in _VALUED):
            raise origin.error(option, "which takes no value." if value else "which needs a value after it.")
        local = not _REMOTE.match(value) and not value.startswith("${")
        if option == "--editable":
            self._add_requirement(value, origin)  # A node has a copy, so there is nothing to edit.
        elif option in ("--requirement", "--constraint") and local:
            into = CONSTRAINTS_FILE if option == "--constraint" else origin.into
            self._add_file(_find(value, origin, [origin.folder, Path.cwd()]), replace(origin, into=into))
        elif option == "--find-links" and local:
            self._add_links(_find(value, origin, [origin.folder, Path.cwd()]), origin)
        elif option.endswith("index-url") and local:
            raise origin.error(option, "with no URL that a node could reach. For a folder, use --find-links.")
        else:
            self.lines[REQUIREMENTS_FILE].append(f"{option} {value}".strip())

    def _add_file(self, file: Path, origin: _Origin) -> None:
        if file in origin.files:
            raise origin.error(file.name, "which includes this file in turn. Remove one of the two lines.")
        if file.suffix in (".toml", ".lock", ".yml", ".yaml", ".py") or not file.is_file():
            raise origin.error(
                str(file),
                "which is not in pip's requirements format. Export it as that, or name a project's folder. "
                "Python files go in the setting modules.",
            )
        for number, line in logical_lines(file):
            self.add(line, _Origin((*origin.files, file), number, origin.into))

    def _add_requirement(self, line: str, origin: _Origin) -> None:
        parts = _LINE.fullmatch(line)
        assert parts  # Every part may be empty.
        name, target, extras, marker, options = (part or "" for part in parts.groups())
        named = re.search(r"#egg=([\w.-]+)", line) or re.match(r"[\w.-]+(?=\s*(?:[\[@=<>~!;]|$))", line)
        if named and canonicalize_name(named[named.lastindex or 0]) == NAME:
            return  # `pip freeze` lists it, but the driver's own copy is installed anyway.
        if _REMOTE.match(target) or "${" in target:
            self.lines[origin.into].append(line)
        elif name or _is_path(target, origin):
            # pip reads these from the current folder; people also expect them beside the file.
            folders = sorted([Path.cwd(), origin.folder], key=lambda at: not is_project(at / target))
            self._add_path(_find(target, origin, folders), name, extras + marker + options, origin)
        else:
            try:
                Requirement(target + extras + marker)
            except InvalidRequirement:
                raise origin.error(
                    line,
                    "which is neither a requirement nor a path. Write one at a time, such as numpy==2.1, "
                    "'numpy>=2,<3' or ./my-project.",
                ) from None
            self.lines[origin.into].append(line)

    def _add_path(self, path: Path, name: str, rest: str, origin: _Origin) -> None:
        if path.name in ("pyproject.toml", "setup.py"):
            path = path.parent
        if path == ROOT.parent.resolve() and is_checkout():
            return
        if is_project(path) or (path.is_file() and path.name.endswith(_ARCHIVES)):
            self.lines[origin.into].append(f"{name}{self._ship(path)}{rest.replace(';', ' ;', 1)}")
        elif path.is_dir():
            self._add_wheels(path, origin)
        elif origin.files:
            raise origin.error(
                path.name, "which is no wheel or project. To include a file, put -r before it."
            )
        else:
            self._add_file(path, origin)

    def _add_wheels(self, folder: Path, origin: _Origin) -> None:
        by_name = defaultdict(list)
        for wheel in self._archives(folder, ".whl"):
            by_name[canonicalize_name(wheel.name.partition("-")[0])].append(wheel)
        if not by_name:
            raise origin.error(
                str(folder),
                "a folder with no pyproject.toml, setup.py or wheels. A plain package goes in the setting "
                "modules.",
            )
        shipped = self._add_links(folder, origin)
        for name, wheels in by_name.items():
            if name != NAME:
                # Among several versions or platforms, the installer chooses.
                self.lines[origin.into].append(name if wheels[1:] else f"{shipped}/{wheels[0].name}")

    def _add_links(self, folder: Path, origin: _Origin) -> str:
        if not folder.is_dir():
            raise origin.error(str(folder), "where --find-links needs a folder or a URL.")
        name = f"local/links-{len(self.lines[REQUIREMENTS_FILE])}"
        files = {f"{name}/{file.name}": file for file in self._archives(folder, *_ARCHIVES)}
        if files:
            self.members |= files
            self.lines[REQUIREMENTS_FILE].append(f"--find-links ./{name}")
        return f"./{name}"

    def _archives(self, folder: Path, *endings: str) -> list[Path]:
        found = (path for path in sorted(folder.iterdir()) if path.name.endswith(endings))
        return [path for path in found if path.is_file() and not is_left_out(path.name, folder)]

    def _ship(self, path: Path) -> str:
        if path not in self._shipped:
            plain = re.sub(r"[^\w.+!-]", "_", path.name, flags=re.ASCII)
            name = f"local/{len(self._shipped)}/{plain}"
            self.members |= (
                folder_members(path, name, self.walker.project(path)) if path.is_dir() else {name: path}
            )
            self._shipped[path] = f"./{name}"
        return self._shipped[path]


def _is_path(target: str, origin: _Origin) -> bool:
    if (
        target.startswith((".", "~", "file:"))
        or re.search(r"[/\\]", target)
        or target.endswith(_FILE_ENDINGS)
    ):
        return True
    # In a file, as for pip, a bare word is a package whatever lies in the folder.
    path = Path(target)
    if origin.files or not target or not os.path.exists(path):
        return False
    return path.is_file() or is_project(path) or any(path.glob("*.whl"))


def _find(target: str, origin: _Origin, folders: list[Path]) -> Path:
    text = url2pathname(urlsplit(target).path) if target.startswith("file:") else target.partition("#egg=")[0]
    for folder in folders:
        for spelling in (text, text.replace("\\", "/")):
            if os.path.exists(path := folder / os.path.expanduser(spelling)):
                return path.resolve()
    remedy = "Check the path, and the current folder."
    if target.startswith("file:"):
        remedy = "If `pip freeze` wrote it, write the file again with `pip list --format=freeze`."
    raise origin.error(target, f"but there is no such file or folder. {remedy}")


def logical_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and text, without comments, and joined where it ends in a backslash."""
    content = file.read_bytes()
    # PowerShell's `>` writes UTF-16. A byte of some other encoding is harmless in a comment.
    text = content.decode(json.detect_encoding(content), errors="replace")
    first, joined = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], start=1):
        first = first or number
        joined += re.sub(r"(^|\s)#.*", "", line).rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
            continue
        if joined.strip():
            yield first, expand_variables(joined.strip())
        first, joined = 0, ""


def expand_variables(text: str) -> str:
    """A ${NAME} that the driver lacks is left for the node's environment."""
    return re.sub(r"\$\{([A-Z0-9_]+)\}", lambda match: os.environ.get(match[1]) or match[0], text)
