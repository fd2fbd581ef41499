"""What a fetch wrote while the job was still running, so that a later one can bring the folder up to date.

The driver may yet change or remove those files. Without this they could not be told from the user's own.
"""

import contextlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import xxhash

from reef_azbatch.protocol import archive
from reef_azbatch.units import MIB

_FOLDER = ""  # In place of a checksum.


class FetchLedger:
    def __init__(self, folder: Path, job_id: str) -> None:
        self._folder = folder
        self._file = folder / f".reef-fetching-{job_id}"
        # For each archive, its "version", and the checksum of each of its "files" by path.
        self._archives: dict[str, dict[str, Any]] = {}
        # Without it, a file that differs is a conflict, which loses nothing.
        with contextlib.suppress(OSError, ValueError):
            self._archives = json.loads(self._file.read_bytes())

    def add(self, name: str, version: str, path: Path) -> None:
        entry = self._archives.setdefault(name, {"version": version, "files": {}})
        entry["files"][path.relative_to(self._folder).as_posix()] = _checksum(path)

    def remove_outdated(self, versions: Mapping[str, str], removed: Collection[str]) -> None:
        """Remove the files of archives that were replaced or `removed`, but for those the user has changed.

        An archive that is merely gone from storage keeps its files, which may be the only copy.
        """
        for name, entry in list(self._archives.items()):
            if name in removed or versions.get(name, entry["version"]) != entry["version"]:
                for relative, checksum in sorted(self._archives.pop(name)["files"].items(), reverse=True):
                    with contextlib.suppress(OSError):  # It is gone, or a folder that holds more.
                        self._remove(relative, checksum)

    def save(self) -> None:
        if self._archives:
            self._file.write_text(json.dumps(self._archives))

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()

    def _remove(self, relative: str, checksum: str) -> None:
        path = archive.contained(self._folder, relative)
        through_a_link = path.resolve() != self._folder.resolve() / relative
        if not through_a_link and _checksum(path) == checksum:
            (os.rmdir if checksum == _FOLDER else os.unlink)(path)


def _checksum(path: Path) -> str:
    if path.is_dir():
        return _FOLDER
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(MIB):
            digest.update(block)
    return digest.hexdigest()
