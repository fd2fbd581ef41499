"""Chooses the files of the user's projects and modules, within limits."""

import os
import stat
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from reef_azbatch.errors import SettingsError
from reef_azbatch.node.bootstrap.plan import LEFT_OUT_FILE
from reef_azbatch.storage.folder_contents import MAX_CODE_BYTES, Found, Walker
from reef_azbatch.units import GIB, format_size

Members = dict[str, Path]  # The name in an archive, and the source.
Contents = dict[str, Path | bytes]

MAX_FOLDER_BYTES, MAX_FOLDER_FILES = MAX_CODE_BYTES, 20_000
MAX_ARCHIVE_BYTES = 4 * GIB
_TOO_LARGE = "Move data out and ship it as a launch's files, or build a wheel and name that in requirements."


def folder_members(folder: Path, name: str, contents: Iterable[Found], remedy: str = _TOO_LARGE) -> Members:
    members: Members = {}
    sizes: Counter[str] = Counter()
    total = 0
    for relative, file, status in contents:
        if stat.S_ISDIR(status.st_mode):
            continue
        members[f"{name}/{relative}".lstrip("/")] = file
        sizes[top := relative.partition("/")[0]] += status.st_size
        total += status.st_size
        if total > MAX_FOLDER_BYTES or len(members) > MAX_FOLDER_FILES:
            culprit = sizes.most_common(1)[0][0] if total > MAX_FOLDER_BYTES else top
            raise SettingsError(
                f"{folder} is past the limit of {format_size(MAX_FOLDER_BYTES)} and {MAX_FOLDER_FILES:,} "
                f"files for a project or a module; look at {culprit!r} in it. {remedy}"
            )
    return members


def module_members(items: Iterable[str], results_dir: Path) -> Members:
    """An item inside another keeps its place there, which is how to ship what the other leaves out."""
    members: Members = {}
    taken: dict[str, Path] = {}
    walker = Walker(results_dir)
    paths = {item: Path(os.path.abspath(os.path.expanduser(item))) for item in items}

    def contents(path: Path, name: str) -> Members:
        return folder_members(path, name, walker.module(path)) if path.is_dir() else {name: path}

    for item, path in paths.items():
        if not path.exists():
            raise SettingsError(
                f"The setting modules names {item!r}, but there is no {path}. Give the path of a .py file "
                "or of a package's folder."
            )
        if os.path.isfile(path / LEFT_OUT_FILE):  # The project's code, as a detached sweep has stored it.
            members |= contents(path, "")
            continue
        if packages := [other for other in paths.values() if other in path.parents]:
            members |= contents(path, path.relative_to(min(packages).parent).as_posix())
            continue
        name = path.name if path.is_dir() else path.name.removesuffix(".py")
        if not name.isidentifier() or not (path.is_dir() or path.suffix == ".py"):
            raise SettingsError(
                f"The setting modules names {item!r}, which Python could not import by that name. Name a .py "
                "file or a package's folder. Projects and wheels go in requirements, and data in files."
            )
        if name == "reef_azbatch":
            raise SettingsError("reef_azbatch reaches the nodes by itself. Remove it from modules.")
        if taken.setdefault(name, path) != path:
            raise SettingsError(f"The modules {taken[name]} and {path} have the same name. Keep one.")
        if not (found := contents(path, path.name)):
            raise SettingsError(
                f"The setting modules names {item!r}, a folder that is empty, or of which git ignores every "
                "file. Check the path, and .gitignore."
            )
        members |= found
    walker.report("To ship one with its package, name it in modules too.", paths.values())
    return members


def check_total(members: Members, setting: str) -> None:
    if (total := sum(path.stat().st_size for path in members.values())) > MAX_ARCHIVE_BYTES:
        raise SettingsError(
            f"The local files in {setting} come to {format_size(total)}, past the limit of "
            f"{format_size(MAX_ARCHIVE_BYTES)}. Take large packages from an index, or use a docker_image."
        )
