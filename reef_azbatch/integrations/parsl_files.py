"""Brings back what an app writes, and takes it on to later apps. Parsl expects a shared file system."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from parsl.data_provider.files import File
from parsl.utils import get_std_fname_mode

from reef_azbatch import ReefError
from reef_azbatch.units import MIB, format_size

# They travel in the result's message, which several processes hold in memory.
MOST_BYTES = 128 * MIB
_STREAMS = ("stdout", "stderr")


@dataclass(frozen=True)
class Wanted:
    path: str  # As the app names it.
    destination: str  # On the driver.
    stream: str | None = None  # "stdout" or "stderr"; None for one of `outputs`.
    append: bool = False


Returned = tuple[Wanted, bytes]


def wanted_streams(kwargs: Mapping[str, Any], run_dir: str) -> Iterator[Wanted]:
    """A bash app's stdout and stderr, unless they go to a folder that only the nodes have."""
    for stream in _STREAMS:
        spec = kwargs.get(stream)
        if spec is None or (isinstance(spec, File) and spec.scheme != "file"):
            continue
        path, mode = (spec.filepath, "w") if isinstance(spec, File) else get_std_fname_mode(stream, spec)
        destination = Path(path).absolute()
        if destination.exists() and not destination.is_file():
            continue  # Such as /dev/null.
        if destination.parent.is_dir() or any(map(destination.is_relative_to, (Path.cwd(), Path(run_dir)))):
            yield Wanted(path, str(destination), stream, append="a" in mode)


def wanted_outputs(kwargs: Mapping[str, Any]) -> Iterator[Wanted]:
    """Those in the container's own folder. An absolute path may be on a mount, and of any size."""
    for file in kwargs.get("outputs", ()):
        if _is_relative_file(file):
            yield Wanted(file.filepath, os.path.abspath(file.filepath))


def read_inputs(args: Sequence[Any], kwargs: Mapping[str, Any], delivered: Set[str]) -> dict[str, bytes]:
    """The app's files that earlier apps wrote, perhaps in other containers."""
    keywords = (value for name, value in kwargs.items() if name not in _STREAMS)
    named = filter(_is_relative_file, (*args, *keywords, *kwargs.get("inputs", ())))
    paths = [Path(file.filepath) for file in named if os.path.normpath(file.filepath) in delivered]
    return {str(file): file.read_bytes() for path in paths for file in _files_at(path)}


def place(inputs: Mapping[str, bytes]) -> None:
    """On the worker. Each appears whole, since other workers of the container may be reading it."""
    for path, data in inputs.items():
        with _open(part := Path(f"{path}.{os.getpid()}.part"), append=False) as file:
            file.write(data)
        part.replace(path)


@contextlib.contextmanager
def redirect_streams(wanted: Sequence[Wanted], kwargs: dict[str, Any]) -> Iterator[dict[Wanted, Path]]:
    """On the worker. Gives where each wanted file will be. Streams go to files of this task's own."""
    sources = {each: Path(each.path).absolute() for each in wanted if not each.stream}
    streams = [each for each in wanted if each.stream]
    if not streams:
        yield sources
        return
    with tempfile.TemporaryDirectory() as folder:
        private: dict[str, Path] = {}  # Both streams may go to one file.
        for each in streams:
            if each.destination not in private:
                sources[each] = private[each.destination] = Path(folder, str(each.stream))
            path = str(private[each.destination])
            is_file = isinstance(kwargs[str(each.stream)], File)
            kwargs[str(each.stream)] = File(path) if is_file else path
        yield sources
        for each, source in sources.items():
            if each.stream and not os.path.isabs(each.path) and source.exists():
                # For a later app in this container that reads it without naming it as a File.
                with source.open("rb") as written, _open(Path(each.path), each.append) as copy:
                    shutil.copyfileobj(written, copy)


def collect(sources: Mapping[Wanted, Path]) -> list[Returned]:
    """On the worker. What the app did not write is left out."""
    streams = [(each, _tail(path)) for each, path in sources.items() if each.stream and path.exists()]
    outputs = {
        replace(each, destination=str(each.destination / file.relative_to(path))): file
        for each, path in sources.items()
        if not each.stream
        for file in _files_at(path)
    }
    if (size := sum(file.stat().st_size for file in outputs.values())) > MOST_BYTES:
        raise ReefError(
            f"The app's outputs ({', '.join(sorted({each.path for each in outputs}))}) take "
            f"{format_size(size)}, and only {format_size(MOST_BYTES)} can come back with its result. Have "
            "the app store them in Blob storage, or give them absolute paths on a mount of the pool."
        )
    return streams + [(each, file.read_bytes()) for each, file in outputs.items()]


def deliver(returned: Iterable[Returned]) -> None:
    """On the driver."""
    for each, data in returned:
        with _open(Path(each.destination), each.append) as file:
            file.write(data)


def _is_relative_file(value: object) -> bool:
    return isinstance(value, File) and value.scheme == "file" and not os.path.isabs(value.filepath)


def _files_at(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def _open(path: Path, append: bool) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("ab" if append else "wb")


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        skipped = file.seek(max(path.stat().st_size - MOST_BYTES, 0))
        note = f"reef-azbatch: the first {skipped:,} bytes were left on the node.\n" if skipped else ""
        return note.encode() + file.read(MOST_BYTES)
