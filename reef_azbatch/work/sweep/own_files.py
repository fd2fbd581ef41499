"""Recognises what a sweep writes on this machine, which must never count among its inputs."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from reef_azbatch.storage.file_scan import LoneFile, Pack, Piece

STDOUT, STDERR = 1, 2


def file_behind(descriptor: int) -> os.stat_result | None:
    """None for a terminal, a pipe or a device."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return status
    return None


def path_behind(descriptor: int) -> Path | None:
    """None also where the system does not tell."""
    with contextlib.suppress(psutil.Error, OSError):
        if file_behind(descriptor):
            return next((Path(f.path) for f in psutil.Process().open_files() if f.fd == descriptor), None)
    return None


class OwnOutput:
    """The files that this process prints to. `>> all.txt` often lies in a shipped folder, and grows."""

    def __init__(self) -> None:
        self._files = list(filter(None, map(file_behind, (STDOUT, STDERR))))
        self._paths = [path.as_posix() for path in filter(None, map(path_behind, (STDOUT, STDERR)))]

    def is_at(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return any(os.path.samestat(path.stat(), file) for file in self._files)
        return False

    def left_out_of(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """A file that grows before it is uploaded would fail every launch. A snapshot has been read."""
        for piece in pieces:
            if isinstance(piece, Pack) and self._files:
                if entries := tuple(entry for entry in piece.entries if not self.is_at(entry.source)):
                    yield replace(piece, entries=entries)
            elif not (isinstance(piece, LoneFile) and self.is_at(piece.entry.source)):
                yield piece

    def lands_at(self, name: str) -> bool:
        """For a shipped file that is known only by its place on the node, which is the end of its path."""
        if not any(path.endswith(f"/{name}") for path in self._paths):
            return False
        return not os.path.exists(name) or self.is_at(Path(name))
