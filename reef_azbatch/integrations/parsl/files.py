"""Brings back what an app writes, and takes it on to later apps. Parsl expects a shared file system.

The driver's copy of a file is the one that counts. Each change to it gets a higher version, by which a
container tells whether its own copy is behind. `node_files.py` is the container's side.
"""

import itertools
import logging
import os
import stat
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parsl.data_provider.files import File
from parsl.utils import get_std_fname_mode

from reef_azbatch import ReefError
from reef_azbatch.units import MIB, format_size

log = logging.getLogger(__name__)

# They travel in the result's message, which several processes hold in memory.
MOST_BYTES = 128 * MIB
_STREAMS = ("stdout", "stderr")

Origin = tuple[str, int]  # The container that wrote a copy, and the version that it started from.


@dataclass(frozen=True)
class Stream:
    name: str  # "stdout" or "stderr"
    path: str
    append: bool


@dataclass(frozen=True)
class Copy:
    """A file or folder on its way to or from a container."""

    path: str  # Relative to the working folder on either side, unless it is a stream's absolute path.
    mode: int = 0  # 0 if it has been deleted.
    data: bytes = b""
    version: int = 0  # From a container, the time at which it was read there.
    origin: Origin | None = None
    stream: Stream | None = None


@dataclass(frozen=True)
class _Record:
    version: int
    content: int | None  # A hash, which shows the user's own edits. None for a log that has grown.
    origin: Origin | None = None
    read_at: int = 0


def wanted_streams(kwargs: Mapping[str, Any], run_dir: str) -> Iterator[Stream]:
    """A bash app's stdout and stderr, unless they go to a folder that only the nodes have."""
    for name in _STREAMS:
        spec = kwargs.get(name)
        if spec is None or (isinstance(spec, File) and spec.scheme != "file"):
            continue
        path, mode = (spec.filepath, "w") if isinstance(spec, File) else get_std_fname_mode(name, spec)
        destination = Path(path).absolute()
        if destination.exists() and not destination.is_file():
            continue  # Such as /dev/null.
        if destination.parent.is_dir() or any(map(destination.is_relative_to, (Path.cwd(), Path(run_dir)))):
            yield Stream(name, os.path.normpath(path), append="a" in mode)


def relative_paths(values: Iterable[object]) -> list[str]:
    """The paths of `File`s in the container's folder. An absolute path may be on a mount, and of any size."""
    paths = (value.filepath for value in values if isinstance(value, File) and value.scheme == "file")
    return [os.path.normpath(path) for path in paths if not os.path.isabs(path)]


class DriverFiles:
    """The files that apps have delivered. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._versions = itertools.count(1)
        self._records: dict[Path, _Record] = {}
        self._delivered_in: dict[Path, set[Path]] = defaultdict(set)  # At or below each path.

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[str]) -> list[Copy]:
        """What apps delivered at the paths that this one names, and its outputs, to which it may append."""
        keywords = (value for name, value in kwargs.items() if name not in _STREAMS)
        named = [*relative_paths((*args, *keywords, *kwargs.get("inputs", ()))), *outputs]
        with self._lock:
            paths = {each for path in named for each in self._delivered_in.get(_absolute(path), ())}
            for path in map(_absolute, outputs):
                if path.is_file():
                    check_size([os.path.relpath(path)], path.stat().st_size)
                paths.update(each for each in (path, path.parent) if each.is_file() or each.is_dir())
            paths.difference_update(Path.cwd().parents)
            return [self._copy(path) for path in sorted(paths)]

    def deliver(self, folder: Path, copies: Iterable[Copy]) -> None:
        with self._lock:
            unseen = [copy.path for copy in copies if self._deliver(_absolute(folder / copy.path), copy)]
        if unseen:
            log.warning(
                "An app has replaced %d of your files without getting their latest contents, so if it "
                "appended, those are lost: %s. To append to a file, name it in outputs, and run the apps "
                "that do so one after another.",
                len(unseen),
                ", ".join(unseen[:5]),
            )

    def _copy(self, path: Path) -> Copy:
        mode, data = read(path)
        record = self._records.get(path)
        if not record or record.content != hash((mode, data)):
            record = self._records[path] = _Record(next(self._versions), hash((mode, data)))
        return Copy(os.path.relpath(path), mode, data, record.version, record.origin)

    def _deliver(self, path: Path, copy: Copy) -> bool:
        """Says whether it replaced contents that the app did not have."""
        record, content, origin, lost = self._records.get(path), None, None, False
        if stat.S_ISDIR(copy.mode):
            write(path, copy.mode, b"")
        elif copy.stream and copy.stream.append:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(copy.data)
        elif record and record.origin == copy.origin and record.read_at > copy.version:
            return False  # Overtaken by a later copy from the same container.
        else:
            mode, (old_mode, old) = copy.mode, read(path)
            assert copy.origin
            related = record and (record.origin == copy.origin or record.version == copy.origin[1])
            if not (record and related and record.content == hash((old_mode, old))):
                if not mode:
                    return False  # What the app deleted is not what is here.
                if old_mode:
                    mode = old_mode | mode & 0o111  # A private file stays private.
                    lost = not copy.stream and not copy.data.startswith(old)
            write(Path(os.path.realpath(path)) if mode else path, mode, copy.data)
            content = hash((path.stat().st_mode if mode else 0, copy.data))
            origin = copy.origin if mode == copy.mode else None  # Otherwise the container's is behind.
        self._records[path] = _Record(next(self._versions), content, origin, copy.version)
        for folder in (path, *path.parents):
            self._delivered_in[folder].add(path)
        return lost


def check_size(outputs: Sequence[str], size: int) -> None:
    if size > MOST_BYTES:
        raise ReefError(
            f"The app's outputs ({', '.join(outputs)}) take {format_size(size)}, and only "
            f"{format_size(MOST_BYTES)} can travel with it. Have the app store them in Blob storage, or "
            "give them absolute paths on a mount of the pool."
        )


def read(path: Path) -> tuple[int, bytes]:
    """Its mode and contents, as in a `Copy`."""
    try:
        return path.stat().st_mode, path.read_bytes() if path.is_file() else b""
    except (FileNotFoundError, NotADirectoryError):
        return 0, b""


def write(path: Path, mode: int, data: bytes) -> None:
    """A file appears whole, since others may be reading it."""
    if stat.S_ISDIR(mode):
        path.mkdir(parents=True, exist_ok=True)
    elif stat.S_ISREG(mode):
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_name(f".reef-{os.urandom(8).hex()}.part")
        try:
            part.touch(0o600)
            part.write_bytes(data)
            part.chmod(mode & 0o777)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
    elif not mode and path.is_file():
        path.unlink()


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))
