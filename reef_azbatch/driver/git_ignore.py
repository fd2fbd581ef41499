"""What git would ignore in a folder, read from its files, so that git need not be installed."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern


class _Line:
    """One pattern. pathspec also matches all that is under a match, where git judges each level by itself."""

    def __init__(self, text: str, base: str) -> None:
        self._pattern = GitIgnoreSpecPattern(text)
        self._base = base
        bare = text.rstrip().removesuffix("/")
        self._any_level = "/" not in bare or bare.lstrip("!/") == "**"
        self._all_inside = bare.endswith("/**")
        self._folders_only = text.rstrip().endswith("/")
        self.ignores = self._pattern.include

    def matches(self, path: str, name: str) -> bool:
        if self._any_level:
            return self._pattern.match_file(name) is not None
        if self._folders_only and not name.endswith("/"):
            return False
        relative = path[len(self._base) :]
        if (found := self._pattern.match_file(relative)) is None:
            return False
        reaches_the_end = found.match.end() == len(relative)
        return not reaches_the_end if self._all_inside else reaches_the_end


@dataclass(frozen=True)
class GitIgnore:
    """The patterns that hold in one folder."""

    _path: str = ""  # From the repository's root, with a slash after it.
    _lines: tuple[_Line, ...] = ()  # The first that matches decides.

    @classmethod
    def of_named(cls, folder: Path) -> "GitIgnore":
        """For a folder that the user asked for, and so without any pattern that would empty it."""
        real = folder.resolve()
        root = next((above for above in (real, *real.parents) if (above / ".git").exists()), None)
        # A project that was unpacked from an archive has its .gitignore, but no repository.
        root = root or (Path.cwd() if real.is_relative_to(Path.cwd()) else real)
        found = cls()._with_files_of(root)
        for name in real.relative_to(root).parts:
            found = found.enter(root := root / name)
        if found.ignores("__init__.py", False) and found.ignores("pyproject.toml", False):
            kept = (line for line in found._lines if not line.matches(f"{found._path}\0", "\0"))
            return cls(found._path, tuple(kept))
        return found

    def enter(self, child: Path) -> "GitIgnore":
        # A submodule follows only its own patterns.
        inside = (
            GitIgnore() if (child / ".git").exists() else GitIgnore(f"{self._path}{child.name}/", self._lines)
        )
        return inside._with_files_of(child)

    def ignores(self, name: str, is_folder: bool) -> bool:
        name += "/" * is_folder
        path = self._path + name
        return next((bool(line.ignores) for line in self._lines if line.matches(path, name)), False)

    def _with_files_of(self, folder: Path) -> "GitIgnore":
        files = [folder / ".gitignore"] if self._path else [_exclude_file(folder), folder / ".gitignore"]
        added = [line for file in files for line in _read(file, self._path)]
        return GitIgnore(self._path, (*reversed(added), *self._lines))


def _exclude_file(root: Path) -> Path:
    git = root / ".git"
    if git.is_file():  # A worktree or a submodule, which says where the real folder is.
        git = root / _text(git).removeprefix("gitdir:").strip()
        git /= _text(git / "commondir").strip()
    return git / "info" / "exclude"


def _read(file: Path, base: str) -> Iterator[_Line]:
    for text in _text(file).split("\n"):
        with contextlib.suppress(ValueError, re.error):  # git, too, passes over a senseless line.
            if (line := _Line(text, base)).ignores is not None:
                yield line


def _text(file: Path) -> str:
    if not file.is_file():
        return ""
    data = file.read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):  # As PowerShell's > writes.
        return data.decode("utf-16", errors="replace").replace("\r\n", "\n")
    return data.decode("utf-8-sig", errors="surrogateescape").replace("\r\n", "\n")
