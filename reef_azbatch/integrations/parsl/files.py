"""Brings back what an app writes, and takes it on to later apps. Parsl expects a shared file system.

The driver's copy of a file is the one that counts. Each change to it gets a higher version, by which a
container tells whether its own copy is behind. What comes back is compared with the fingerprint of what the
container had, so nothing that it lacked is lost. `node_files.py` is the container's side.
"""

import hashlib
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
MAX_BYTES = 128 * MIB
_STREAMS = ("stdout", "stderr")
_lock = threading.Lock()  # For all executors, since their apps may write the same files.
_versions = itertools.count(1)


@dataclass(frozen=True)
class Stream:
    name: str  # "stdout" or "stderr"
    path: str
    append: bool


@dataclass(frozen=True)
class Fingerprint:
    mode: int
    size: int
    digest: bytes

    @classmethod
    def of(cls, mode: int, data: bytes) -> "Fingerprint":
        return cls(mode, len(data), hashlib.sha256(data).digest())

    def begins(self, data: bytes) -> bool:
        """Whether `data` is this file, perhaps with more at its end."""
        return stat.S_ISREG(self.mode) and self == self.of(self.mode, data[: self.size])


ABSENT = Fingerprint.of(0, b"")


@dataclass(frozen=True)
class Copy:
    """A file or folder on its way to or from a container."""

    path: str  # Relative to the working folder on either side, unless it is a stream's absolute path.
    mode: int  # 0 if it has been deleted.
    data: bytes
    version: int  # From a container, the time at which it was read there.
    origin: str  # Names the container's copy that it comes from, if any.
    sent: Fingerprint  # What the driver sent. From a container, that is what its copy started as.
    stream: Stream | None = None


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
        # Each file's version, its origin, and a fingerprint that shows the user's own edits.
        self._records: dict[Path, tuple[int, str, Fingerprint]] = {}
        # By origin, the last copy that came: when it was read, what it held, and what the file here became.
        self._returned: dict[str, tuple[int, Fingerprint, Fingerprint]] = {}
        self._delivered_in: dict[Path, set[Path]] = defaultdict(set)  # At or below each path.

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[str]) -> list[Copy]:
        """What apps delivered at the paths that this one names, and its outputs, to which it may append."""
        keywords = (value for name, value in kwargs.items() if name not in _STREAMS)
        named = [*relative_paths((*args, *keywords, *kwargs.get("inputs", ()))), *outputs]
        with _lock:
            paths = {each for path in named for each in self._delivered_in.get(_absolute(path), ())}
            for path in map(_absolute, outputs):
                if path.is_file():
                    check_size(f"output {os.path.relpath(path)}", path.stat().st_size)
                paths.update(each for each in (path, path.parent) if each.is_file() or each.is_dir())
            paths.difference_update(Path.cwd().parents)
            return [self._copy(path) for path in sorted(paths)]

    def deliver(self, folder: Path, copies: Iterable[Copy], run_dir: str) -> None:
        """Apply an app's changes to `folder`. Contents that it replaces unseen are kept under `run_dir`."""
        with _lock:
            keep_in = Path(run_dir, "replaced", str(next(_versions)))
            kept = []
            try:
                for copy in copies:
                    path = _absolute(folder / copy.path)
                    name = path.relative_to(folder if path.is_relative_to(folder) else path.anchor)
                    if self._deliver(path, copy, keep_in / name):
                        kept.append(copy.path)
                    for each in (path, *path.parents):
                        self._delivered_in[each].add(path)
            finally:
                if kept:
                    log.warning(
                        "An app has replaced or deleted %d of your files without having their latest "
                        "contents, which are kept in %s: %s.",
                        len(kept),
                        keep_in,
                        ", ".join(kept[:5]),
                    )

    def _copy(self, path: Path) -> Copy:
        mode, data = read(path)
        now = Fingerprint.of(mode, data)
        if path not in self._records or self._records[path][-1] != now:
            self._records[path] = next(_versions), "", now
        return Copy(os.path.relpath(path), mode, data, *self._records[path])

    def _deliver(self, path: Path, copy: Copy, keep_as: Path) -> bool:
        """Says whether it had to keep the earlier contents."""
        read_at, there, here = self._returned.get(copy.origin, (0, copy.sent, copy.sent))
        if stat.S_ISDIR(copy.mode):
            write(path, copy.mode, b"")
            return False
        if copy.stream and copy.stream.append:
            _append(path, copy.data)
            self._returned[copy.origin] = read_at, ABSENT, ABSENT  # The whole of a log is never seen.
            return False
        if read_at > copy.version:
            return False  # Overtaken by a later copy from the same container.
        old_mode, old = read(path)
        seen = there.size == len(old) and there.begins(old)
        appended = copy.mode and not copy.stream and there.begins(copy.data)
        # A rewrite can begin as the old file did, so only whole lines count.
        appended = appended and all(part[-1:] in b"\n" for part in (copy.data[: there.size], copy.data))
        mode, data, keep = copy.mode, copy.data, False
        if old_mode and not seen and appended and (here.begins(old) or len(data) == there.size):
            _append(path, data[there.size :])
            data = old + data[there.size :]
        else:
            if keep := bool(old) and not seen:
                write(keep_as, stat.S_IFREG | 0o600, old)
            if mode and old_mode and not (seen and old_mode == there.mode):
                mode = old_mode | mode & 0o111  # A private file stays private.
            write(Path(os.path.realpath(path)) if mode else path, mode, data)
        there, here = Fingerprint.of(copy.mode, copy.data), Fingerprint.of(mode and path.stat().st_mode, data)
        self._returned[copy.origin] = copy.version, there, here
        self._records[path] = next(_versions), copy.origin if here == there else "", here
        return keep


def check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise ReefError(
            f"The app's {what} came to {format_size(size)}, and only {format_size(MAX_BYTES)} can travel "
            "with it. Have the app store such data in Blob storage, or at an absolute path on a mount of "
            "the pool."
        )


def read(path: Path, start: int = 0) -> tuple[int, bytes]:
    """Its mode and contents, as in a `Copy`."""
    try:
        if not stat.S_ISREG(mode := path.stat().st_mode):
            return mode, b""
        with path.open("rb") as file:
            file.seek(start)
            return mode, file.read()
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


def _append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))
