"""The container's side of `files.py`.

A container's workers share its working folder. So they take turns here, and share notes on each file: which
version the driver sent, how the file looked when it last held nothing new, and how much of a log went back.
"""

import contextlib
import hashlib
import json
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from parsl.data_provider.files import File

from reef_azbatch.integrations.parsl.files import MOST_BYTES, Copy, Origin, Stream, check_size, read, write
from reef_azbatch.integrations.parsl.worker import PRIVATE_FOLDER

# Two writes within this time may leave a file with the same timestamp.
TIMESTAMP_SECONDS = 0.02


class AppFiles(contextlib.ExitStack):
    """The files of one run of an app."""

    def __init__(self, outputs: Sequence[str], streams: Sequence[Stream]) -> None:
        super().__init__()
        self._folder = Path.cwd()  # The app may leave it.
        self._outputs = outputs
        # Both streams may go to one file, and one that is named in `outputs` travels as an output.
        appending_first = sorted(streams, key=lambda each: not each.append)
        self._streams = {each.path: each for each in appending_first if each.path not in outputs}
        self._absolute = [each for each in streams if os.path.isabs(each.path)]
        self._sources = {path: self._folder / path for path in self._streams}
        self._logs: dict[str, tuple[IO[bytes], int]] = {}  # Each with its version when it was opened.
        self._before: dict[str, list[int]] = {}

    def prepare(self, inputs: Sequence[Copy], kwargs: dict[str, Any]) -> None:
        """Streams with absolute paths, which are the driver's, are pointed at temporary files in `kwargs`."""
        private = self.enter_context(tempfile.TemporaryDirectory()) if self._absolute else ""
        for each in self._absolute:
            source = self._sources[each.path] = Path(private, self._streams[each.path].name)
            kwargs[each.name] = File(source) if isinstance(kwargs[each.name], File) else str(source)
        if not (inputs or self._outputs or self._streams):
            return
        with _locked():
            for copy in inputs:
                self._place(copy)
            for path, each in self._streams.items():
                if each.append and each not in self._absolute:
                    self._open_log(path)
            # An output that the driver lacks goes back even if it was here already.
            lacking = set(self._outputs) - {copy.path for copy in inputs if copy.mode}
            self._before = {path: stamp for path, stamp in self._scan().items() if path not in lacking}
        newest = max((stamp[-1] for stamp in self._before.values() if stamp), default=0) / 1e9
        time.sleep(min(max(newest + TIMESTAMP_SECONDS - time.time(), 0), TIMESTAMP_SECONDS))

    def collect(self) -> list[Copy]:
        """What has been made, changed or deleted since `prepare`."""
        if not (self._outputs or self._streams):
            return []
        with _locked():
            after = self._scan()
            changed = [
                path
                for path in sorted({*self._before, *after} - {*self._logs})
                if after.get(path) != self._before.get(path) and self._should_return(path, after.get(path))
            ]
            files = [path for path in changed if path not in self._streams]
            check_size(self._outputs, sum(after[path][0] for path in files if after.get(path)))
            copies = [Copy(path, *read(self._folder / path)) for path in files]
            for path in self._streams.keys() & changed & after.keys():
                with self._sources[path].open("rb") as file:
                    mode = os.fstat(file.fileno()).st_mode
                    copies.append(Copy(path, mode, _tail(file, 0), stream=self._streams[path]))
            for path in self._logs:
                copies += self._read_log(path)
            now = time.monotonic_ns()
            return [replace(copy, version=now, origin=_origin(copy.path)) for copy in copies]

    def _place(self, copy: Copy) -> None:
        path, origin = self._folder / copy.path, _origin(copy.path)
        if path.exists() and (copy.version <= origin[1] or copy.origin == origin):
            return  # The copy here is the same, or newer.
        write(path, copy.mode, copy.data)
        version = max(copy.version, origin[1])
        _note(copy.path, {"version": version, "stamp": _stamp(path), f"sent {version}": len(copy.data)})

    def _scan(self) -> dict[str, list[int]]:
        paths = dict(self._sources)
        for output in self._outputs:
            for path in _walk(self._folder / output):
                paths[os.path.relpath(path, self._folder)] = path
        return {name: stamp for name, path in paths.items() if (stamp := _stamp(path)) is not None}

    def _should_return(self, path: str, stamp: list[int] | None) -> bool:
        """A file stays if another app has brought it from the driver meanwhile, or has it as its log."""
        if not stamp or path in self._streams:
            return True
        if stamp == _notes(path).get("stamp"):
            return path in self._outputs and path not in self._before
        with contextlib.suppress(FileNotFoundError), (self._folder / path).open("rb") as file:
            return path in self._outputs or not _is_open_log(file)
        return False

    def _open_log(self, path: str) -> None:
        import fcntl

        self._sources[path].parent.mkdir(parents=True, exist_ok=True)
        file, version = self.enter_context(self._sources[path].open("a+b")), _origin(path)[1]
        if not _is_open_log(file):
            _note(path, {f"sent {version}": file.tell()})
        fcntl.flock(file, fcntl.LOCK_SH)
        self._logs[path] = file, version

    def _read_log(self, path: str) -> Iterator[Copy]:
        """Apps may share a log, so each takes what none has taken yet."""
        opened, version = self._logs[path]
        files = {version: opened}
        if (latest := _origin(path)[1]) != version and self._sources[path].is_file():
            files[latest] = self.enter_context(self._sources[path].open("rb"))  # Placed while the app ran.
        for version, file in files.items():
            data = _tail(file, _notes(path).get(f"sent {version}", 0))
            _note(path, {f"sent {version}": file.tell(), "stamp": _stamp(self._sources[path])})
            yield Copy(path, stat.S_IFREG, data, stream=self._streams[path])


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    import fcntl  # Not on Windows, where a driver imports this module.

    with Path(os.environ[PRIVATE_FOLDER], "files.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _is_open_log(file: IO[bytes]) -> bool:
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _notes_file(path: str) -> Path:
    return Path(os.environ[PRIVATE_FOLDER], hashlib.sha256(os.fsencode(path)).hexdigest())


def _notes(path: str) -> dict[str, Any]:
    return dict(json.loads(read(_notes_file(path))[1] or "{}"))


def _note(path: str, changes: dict[str, Any]) -> None:
    write(_notes_file(path), stat.S_IFREG | 0o600, json.dumps(_notes(path) | changes).encode())


def _origin(path: str) -> Origin:
    return os.environ["REEF_CONTAINER_ID"] + os.environ[PRIVATE_FOLDER], _notes(path).get("version", 0)


def _walk(path: Path, above: Sequence[Path] = ()) -> Iterator[Path]:
    """It follows links, but for those that lead back up."""
    if not path.is_dir():
        yield path
    elif not any(folder.is_relative_to(path.resolve()) for folder in above):
        yield path
        with contextlib.suppress(FileNotFoundError):  # Another app may be removing it.
            for child in path.iterdir():
                yield from _walk(child, (*above, path.resolve()))


def _stamp(path: Path) -> list[int] | None:
    """It changes when a file does. A folder's is empty, and anything else has none."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return [status.st_size, status.st_ino, status.st_ctime_ns]
    return [] if path.is_dir() else None


def _tail(file: IO[bytes], start: int) -> bytes:
    size = file.seek(0, os.SEEK_END)
    start = start if start <= size else 0  # The app has cut it short.
    skipped = file.seek(max(size - MOST_BYTES, start)) - start
    note = f"reef-azbatch: the first {skipped:,} bytes were left on the node.\n" if skipped else ""
    return note.encode() + file.read(MOST_BYTES)
