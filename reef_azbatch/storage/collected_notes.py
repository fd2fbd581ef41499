"""A submitted driver's notes on the outputs that it has collected, for its runner.

Those outputs stay in storage. By the notes, the runner tells which folders the driver went on to change.
"""

import logging
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from reef_azbatch.settings import submitted
from reef_azbatch.storage import records

log = logging.getLogger(__name__)

Stamps = dict[str, list[int]]


@dataclass(frozen=True)
class Note:
    blob: str  # The archive's name in the container of outputs.
    folder: str
    stamps: Stamps


def stamp(path: Path) -> list[int]:
    """Changes when a file does, or a folder's mode."""
    try:
        status = path.stat()
    except FileNotFoundError:  # A process that the driver left may still be at work.
        return []
    if stat.S_ISDIR(status.st_mode):
        return [status.st_mode]
    return [status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns]


def stamp_folder(folder: Path) -> Stamps:
    return {path.relative_to(folder).as_posix(): stamp(path) for path in folder.rglob("*")}


def read_notes(runner_folder: Path) -> Iterator[Note]:
    """The oldest first."""
    paths = (runner_folder / submitted.NOTES_FOLDER).glob("*.json")
    return (records.decode(Note, path.read_bytes(), path) for path in sorted(paths))


def add_note(runner_folder: Path, process_id: str, blob: str, folder: Path) -> None:
    """Call before the driver hears of the exit."""
    path = runner_folder / submitted.NOTES_FOLDER / f"{time.monotonic_ns():020}-{process_id}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(records.encode(Note(blob, str(folder), stamp_folder(folder))))
        partial.rename(path)
    except OSError as error:
        log.warning("%s will be stored among the driver's own files too: %s", folder, error)
