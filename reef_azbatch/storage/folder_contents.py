"""The one rule for what a shipped folder leaves out, and the walk that applies it.

The rule is for what a folder holds. A path that the user names is never judged.
"""

import errno
import fnmatch
import functools
import logging
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from reef_azbatch.errors import BadInput
from reef_azbatch.protocol.archive import MAX_DEPTH
from reef_azbatch.settings import Settings
from reef_azbatch.settings.parsers import read_toml
from reef_azbatch.settings.sources import FILE_NAME, FILES_READ, KEYS_LOADED, variable_of

if TYPE_CHECKING:
    from reef_azbatch.storage.git_ignore import GitIgnore

log = logging.getLogger(__name__)

# It marks a job's results folder, and holds the version of that folder's format.
FORMAT_FILE = ".reef-format"
SWEEP_FOLDER, SWEEP_LOCK = ".sweep", "lock"  # They mark a map's results folder.
MOST_NAMES_REPORTED = 8


class Reason(Enum):
    """Why something is left out, in the order in which it is reported. Litter is not reported."""

    SECRET = "may hold secrets"
    VERSION_CONTROL = "version control"
    ENVIRONMENT = "virtual environments"
    RESULTS = "results"
    IGNORED = "ignored by git"
    BUILT = "not source"
    UNUSABLE = "broken or looping links, sockets and pipes"
    LITTER = ""


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)), re.IGNORECASE)


_SECRET = _any_of(
    *(f"*{FILE_NAME}*", ".env", ".env[ 0-9._-]*", ".envrc", ".envrc.*", ".flaskenv", ".Renviron"),
    *(".ssh", ".gnupg", ".aws", ".azure", ".netrc", ".pypirc", ".git-credentials", ".npmrc", ".pgpass"),
)
_SECRET_FILE = _any_of("*.env", "*.env.bak", "*.env.local", "*.env.old", "*.env.orig")
_EXAMPLE = _any_of(*(f"*.env*[._-]{word}" for word in ("example", "sample", "template", "dist")))
_VERSION_CONTROL = _any_of(".git", ".hg", ".svn", ".bzr", ".jj")
_LITTER = _any_of("__pycache__", ".DS_Store", ".ipynb_checkpoints", ".#*", "#*#", "*~", ".*.sw[a-p]")
_LITTER_IN_CODE = _any_of("*.pyc", "*.egg-info", ".cache", ".*_cache", ".hypothesis", ".idea", ".vscode")
_ENVIRONMENTS_IN_CODE = (".venv", ".tox", ".nox", "node_modules")
# Only these are opened to see if they hold our settings or keys, since a folder may have a million files.
_MAY_BE_SETTINGS = re.compile(r"toml|settings|\.(conf|config|cfg|ini|sh)$|^\.?[a-z_-]+$", re.IGNORECASE)
_LARGEST_SETTINGS_FILE = 256 << 10
_SETTINGS = {setting.name for setting in fields(Settings)}
_SECRET_SETTINGS = {setting.name for setting in fields(Settings) if not setting.repr}
_SECRET_SETTING = re.compile("|".join(_SECRET_SETTINGS).replace("_", "[-_]").encode(), re.IGNORECASE)
_LEADS_NOWHERE = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)


class Found(NamedTuple):
    name: str  # Under the folder that was walked.
    path: Path
    status: os.stat_result


@dataclass(frozen=True)
class _Level:
    """A folder that is being walked."""

    path: Path
    prefix: str
    names: Iterator[str]
    ignore: "GitIgnore | None"


class Walker:
    """Walks the folders of one shipment, and remembers what it left out of them."""

    def __init__(self, results_dir: Path | None = None) -> None:
        self._results = results_dir.stat() if results_dir and os.path.isdir(results_dir) else None
        self._left_out: dict[Path, Reason] = {}

    def data(self, folder: Path) -> Iterator[Found]:
        """Files and folders, sorted, each folder before what it holds. Links are followed.

        A folder that came from a node, such as a checkpoint, goes back whole.
        """
        return self._walk(folder, whole=_is_on_a_node() or self._is_collected(folder))

    def installed(self, folder: Path) -> Iterator[Found]:
        """For a package that may lie in a virtual environment, all of which git ignores."""
        return self._walk(folder)

    def top_files(self, folder: Path) -> Iterator[Found]:
        return self._walk(folder, descend=False)

    def module(self, folder: Path) -> Iterator[Found]:
        """As `data`, and without caches or what git ignores."""
        return self._walk(folder, whole=True) if _is_on_a_node() else self._code(folder, ())

    def project(self, folder: Path) -> Iterator[Found]:
        """As `module`. A backend would put a stale `build` into the wheel."""
        return self._code(folder, ("build", "dist"))

    def report(self, remedy: str, named: Iterable[Path] = ()) -> None:
        """Say in one line what was left out and not `named`, unless this process has said so already."""
        if not self._left_out:
            return
        shipped = set(map(os.path.abspath, named))
        told = [
            (reason, path)
            for reason in Reason
            for path, why in self._left_out.items()
            if why is reason and os.path.abspath(path) not in shipped
        ]
        groups: dict[Reason, list[str]] = {}
        for reason, path in told[:MOST_NAMES_REPORTED]:
            groups.setdefault(reason, []).append(_shown(path))
        parts = [f"{', '.join(names)} ({reason.value})" for reason, names in groups.items()]
        if len(told) > MOST_NAMES_REPORTED:
            parts.append(f"and {len(told) - MOST_NAMES_REPORTED:,} more")
        if parts:
            _warn_once(f"Not shipped: {'; '.join(parts)}. {remedy}", os.getcwd())

    def _is_collected(self, folder: Path) -> bool:
        return any(
            os.path.exists(job / FORMAT_FILE) and self._is_results(job.parent.stat())
            for job in folder.resolve().parents
        )

    def _is_results(self, status: os.stat_result) -> bool:
        return self._results is not None and os.path.samestat(status, self._results)

    def _code(self, folder: Path, built: Collection[str]) -> Iterator[Found]:
        from reef_azbatch.storage.git_ignore import GitIgnore  # A node lacks pathspec.

        return self._walk(folder, ignore=GitIgnore.of_named(folder), built=built)

    def _walk(
        self,
        top: Path,
        *,
        whole: bool = False,
        descend: bool = True,
        ignore: "GitIgnore | None" = None,
        built: Collection[str] = (),
    ) -> Iterator[Found]:
        levels = [_Level(top, "", iter(sorted(os.listdir(top))), ignore)]
        while levels:
            level = levels[-1]
            if (name := next(level.names, None)) is None:
                levels.pop()
                continue
            path = level.path / name
            if (status := _status(path, follow=False)) is None:
                continue  # It has gone since the folder was listed.
            if is_link := stat.S_ISLNK(status.st_mode):
                status = _status(path) or status
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder and not descend:
                continue
            reason = None
            if not whole:
                reason = _why_omit(path, status) or (_why_omit_link(path, status, top) if is_link else None)
            if not reason and level.ignore:
                reason = _why_omit_code(path, is_folder, level.ignore, () if level.prefix else built)
            if reason := reason or self._why_omit_special(path, status, is_link, levels):
                if reason is not Reason.LITTER:
                    self._left_out[path] = reason
                continue
            found = Found(level.prefix + name, path, status)
            if len(levels) > MAX_DEPTH:
                raise BadInput(
                    f"Cannot ship {top}: {found.name.partition('/')[0]!r} in it is past the limit of "
                    f"{MAX_DEPTH} levels of folders. Ship an archive."
                )
            if is_folder:
                try:
                    names = iter(sorted(os.listdir(path)))
                except FileNotFoundError:
                    continue
                inside = level.ignore and level.ignore.enter(path)
                levels.append(_Level(path, f"{found.name}/", names, inside))
            yield found

    def _why_omit_special(
        self, path: Path, status: os.stat_result, is_link: bool, levels: list[_Level]
    ) -> Reason | None:
        if not stat.S_ISDIR(status.st_mode):
            return None if stat.S_ISREG(status.st_mode) else Reason.UNUSABLE
        if self._is_results(status):
            return Reason.RESULTS
        if is_link and any(level.path.resolve().is_relative_to(path.resolve()) for level in levels):
            return Reason.UNUSABLE
        return None


def is_left_out(name: str, folder: Path = Path()) -> bool:
    """Whether `folder`, shipped as data, would go without the relative POSIX path `name`.

    The path need not exist, but only if it does can a virtual environment or a renamed settings file show.
    """
    path = folder
    for part in PurePosixPath(name).parts:
        path /= part
        status = _status(path)
        if _why_omit(path, status) or (status and path.is_symlink() and _why_omit_link(path, status, folder)):
            return True
    return False


def holds_a_sweep(folder: Path) -> bool:
    return os.path.exists(folder / SWEEP_FOLDER / SWEEP_LOCK)


def _why_omit(path: Path, status: os.stat_result | None) -> Reason | None:
    name, is_folder = path.name, status is not None and stat.S_ISDIR(status.st_mode)
    if _LITTER.match(name):
        return Reason.LITTER
    if is_folder and (os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta")):
        return Reason.ENVIRONMENT
    if _is_secret(name) or (not is_folder and _SECRET_FILE.match(name)):
        return Reason.SECRET
    if _VERSION_CONTROL.match(name):
        return Reason.VERSION_CONTROL
    if name == Settings.results_dir.name:
        return Reason.RESULTS
    return Reason.SECRET if status and _holds_settings(path, status) else None


def _why_omit_link(link: Path, status: os.stat_result, top: Path) -> Reason | None:
    """A link is judged as each place that it leads to, and by the folders that hold those."""
    if stat.S_ISLNK(status.st_mode):
        return None  # It leads nowhere.
    real_top = top.resolve()
    while link.is_symlink():
        target = link.parent / os.readlink(link)
        link = target.resolve() if target.name == ".." else target.parent.resolve() / target.name
        if (reason := _why_omit(link, status)) and reason is not Reason.LITTER:
            return reason
        if "/.git/annex/objects/" in link.as_posix():
            continue  # git-annex and DataLad keep the user's data there.
        for folder in link.parents:
            if real_top.is_relative_to(folder):
                break
            if _is_secret(folder.name):
                return Reason.SECRET
            if _VERSION_CONTROL.match(folder.name):
                return Reason.VERSION_CONTROL
    return None


def _why_omit_code(path: Path, is_folder: bool, ignore: "GitIgnore", built: Collection[str]) -> Reason | None:
    if _LITTER_IN_CODE.match(name := path.name):
        return Reason.LITTER
    if name in _ENVIRONMENTS_IN_CODE:
        return Reason.ENVIRONMENT
    if is_folder and holds_a_sweep(path):
        return Reason.RESULTS
    if is_folder and name in built:
        return Reason.BUILT
    return Reason.IGNORED if ignore.ignores(name, is_folder) else None


def _is_secret(name: str) -> bool:
    return bool(_SECRET.match(name) and not _EXAMPLE.match(name))


def _holds_settings(path: Path, status: os.stat_result) -> bool:
    """By content, so that another account's settings file stays too, though this process never read it."""
    if any(path.name == file.name and path.resolve() == file for file in tuple(FILES_READ)):
        return True
    small = stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_SETTINGS_FILE
    if not small or not _MAY_BE_SETTINGS.search(path.name):
        return False
    try:
        content = path.read_bytes()
        if any(key in content for key in tuple(KEYS_LOADED)):
            return True
        table = read_toml(content.decode("utf-8-sig")) if _SECRET_SETTING.search(content) else {}
    except (OSError, ValueError):
        return False
    names = {key.lower().replace("-", "_") for key in table}
    return names <= _SETTINGS and bool(names & _SECRET_SETTINGS)


def _is_on_a_node() -> bool:
    """Whether this is a submitted driver, whose files passed the rule when they left the user's machine."""
    return bool(os.environ.get(variable_of("in_job")))


def _status(path: Path, *, follow: bool = True) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow)
    except OSError as error:
        if error.errno in _LEADS_NOWHERE:
            return None
        raise


def _shown(path: Path) -> str:
    full = Path(os.path.abspath(path))
    text = str(full.relative_to(Path.cwd()) if full.is_relative_to(Path.cwd()) else full)
    return text if text.isprintable() else ascii(text)


@functools.lru_cache(maxsize=1024)
def _warn_once(message: str, current_folder: str) -> None:
    log.warning("%s", message)
