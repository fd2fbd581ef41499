"""The node's cache of input files, which all its shims share. Everything here blocks.

    <sha256>-<size>/    an entry, as `locks` describes it
        partial*        the work in progress of whoever is building it
        444, 555, ...   the content, once for each mode that hard links to it need
        tree/           the content unpacked: `files/` and a `manifest`

Cached files are read-only, but a process can still spoil one through its hard link. So each has
the same old modification time, which any write changes, and is checked before and after every use.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from reef_azbatch.node.files.storage import Abandoned, Storage
from reef_azbatch.node.system import locks, remove_tree
from reef_azbatch.node.system.locks import LOCK_FILE, acquire, by_last_use, evict, pin
from reef_azbatch.node.system.messages import Explained
from reef_azbatch.protocol import archive
from reef_azbatch.protocol.shim_pb2 import Input

_STAMP_NS = 946_684_800 * 10**9  # The start of 2000: old, yet late enough for a zip file.
_WRITE_BITS = 0o222
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}-(\d+)")

# A name, a mode, and a size unless it is a folder.
_Manifest = list[tuple[str, int, int | None]]
HardLinks = dict[str, int]  # The path of each link into the cache, and its inode.


class InputCache:
    def __init__(self, shared_folder: Path) -> None:
        # For each user, since one cannot link to another's files or evict them.
        self._root = shared_folder / f"reef-azbatch-cache-v1-{locks.user_id()}"

    def entry(self, item: Input) -> "Entry":
        name = f"{item.sha256}-{item.size}"
        if not _ENTRY_NAME.fullmatch(name) or item.WhichOneof("form") is None:
            raise Explained(
                "An input is malformed. Use the same version of reef-azbatch on driver and nodes."
            )
        return Entry(self._root / name, item)

    def trim(self, limit: int) -> bool:
        """Drop stale downloads, then the least recently used entries. Return whether the rest fits."""
        sizes = {}
        for _, folder in by_last_use(self._root, "*"):
            if name := _ENTRY_NAME.fullmatch(folder.name):
                with contextlib.suppress(OSError):
                    sizes[folder] = int(name[1]) * _count_copies(folder)
        total = sum(sizes.values())
        for folder, size in sizes.items():
            if total > limit and evict(folder):
                total -= size
        return total <= limit


class Entry:
    """One input's view of a cache entry."""

    def __init__(self, folder: Path, item: Input) -> None:
        self.folder = folder
        self._item = item
        self._is_archive = item.HasField("archive")
        self._is_tree = item.shared and self._is_archive
        self._linked_mode = item.file.mode & archive.PERMISSION_BITS & ~_WRITE_BITS
        self._is_linked_file = item.shared and not self._is_archive

    def is_ready(self) -> bool:
        return (self._intact_manifest() if self._is_tree else self._usable_file()) is not None

    def fetch(self, storage: Storage, abandoned: threading.Event) -> int:
        """Make the entry ready, and return its pin."""

        def pause() -> None:
            if abandoned.wait(0.02):
                raise Abandoned

        def build(_lock: int) -> None:
            _remove_partials(self.folder)
            try:
                self._build(storage, abandoned)
            finally:
                _remove_partials(self.folder)

        return acquire(self.folder, self.is_ready, build, pause)

    def _build(self, storage: Storage, abandoned: threading.Event) -> None:
        partial = self.folder / "partial"
        if other_mode := self._any_intact_file():
            shutil.copyfile(other_mode, partial)
        else:
            item = self._item
            version = item.version if item.HasField("version") else None
            storage.download(item.blob, partial, abandoned, item.sha256, item.size, version)
        if self._is_tree:
            self._unpack_tree(partial)
        else:
            mode = self._linked_mode if self._is_linked_file else 0o444
            _make_read_only(partial, mode)
            partial.replace(self.folder / f"{mode:03o}")

    def place(self, working_folder: Path, hard_links: HardLinks) -> bool:
        """Put the input in a working folder, and add to `hard_links`. Return False if it must be fetched."""
        if not self.folder.exists():
            return False
        descriptor = pin(self.folder)
        try:
            return (self._place_tree if self._is_tree else self._place_file)(working_folder, hard_links)
        except FileNotFoundError:
            return False  # Another shim found it spoiled, and is replacing it.
        finally:
            os.close(descriptor)

    def _place_file(self, working_folder: Path, hard_links: HardLinks) -> bool:
        source = self._usable_file()
        if source is None:
            return False
        if self._is_archive:
            with source.open("rb") as content:
                archive.unpack(content, working_folder)
            return True
        target = archive.contained(working_folder, self._item.file.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if self._item.shared:
            _link(str(source), str(target), hard_links)
        else:
            target.unlink(missing_ok=True)  # It may be a link into the cache.
            shutil.copyfile(source, target)
            target.chmod(self._item.file.mode & archive.PERMISSION_BITS)
        return True

    def _place_tree(self, working_folder: Path, hard_links: HardLinks) -> bool:
        manifest = self._intact_manifest()
        if manifest is None:
            return False
        files = self.folder / "tree" / "files"
        for name, mode, size in manifest:
            if size is None:
                (folder := working_folder / name).mkdir(exist_ok=True)
                folder.chmod(mode)
            else:
                # A Path costs more than the link.
                _link(f"{files}/{name}", f"{working_folder}/{name}", hard_links)
        return True

    def _usable_file(self) -> Path | None:
        if not self._is_linked_file:
            return self._any_intact_file()
        path = self.folder / f"{self._linked_mode:03o}"
        return path if _is_intact(path, self._linked_mode, self._item.size) else None

    def _any_intact_file(self) -> Path | None:
        with contextlib.suppress(FileNotFoundError):
            for name in filter(str.isdigit, os.listdir(self.folder)):
                mode = int(name, 8)
                if mode & stat.S_IRUSR and _is_intact(self.folder / name, mode, self._item.size):
                    return self.folder / name
        return None

    def _intact_manifest(self) -> _Manifest | None:
        try:
            manifest: _Manifest = json.loads((self.folder / "tree" / "manifest").read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        files = self.folder / "tree" / "files"
        intact = all(
            size is None or _is_intact(f"{files}/{name}", mode, size) for name, mode, size in manifest
        )
        return manifest if intact else None

    def _unpack_tree(self, tar: Path) -> None:
        draft = self.folder / "partial-tree"
        files = draft / "files"
        files.mkdir(parents=True)
        with tar.open("rb") as content:
            archive.unpack(content, files)
        manifest: _Manifest = []
        # From the top down, so that each folder is listed before what it holds.
        for parent, folder_names, file_names in os.walk(files):
            for name in folder_names + file_names:
                status = os.stat(path := f"{parent}/{name}")
                mode, size = stat.S_IMODE(status.st_mode), None
                if not stat.S_ISDIR(status.st_mode):
                    mode, size = mode & ~_WRITE_BITS, status.st_size
                    _make_read_only(path, mode)
                manifest.append((path.removeprefix(f"{files}/"), mode, size))
        (draft / "manifest").write_text(json.dumps(manifest))
        remove_tree(str(self.folder / "tree"))
        draft.rename(self.folder / "tree")


def _count_copies(folder: Path) -> int:
    """How many times an entry holds its content, once what a dead shim left in it is gone."""
    names = set(os.listdir(folder)) - {LOCK_FILE}
    partials = {name for name in names if name.startswith("partial")}
    if partials or not names:
        with locks.unless_pinned(folder) as unused:
            if unused:
                _remove_partials(folder)
                names = set(os.listdir(folder)) - {LOCK_FILE}
                if not names:
                    remove_tree(str(folder))
    return len(names)


def _remove_partials(folder: Path) -> None:
    for partial in folder.glob("partial*"):
        remove_tree(str(partial))


def _make_read_only(path: Path | str, mode: int) -> None:
    os.chmod(path, mode)
    os.utime(path, ns=(_STAMP_NS, _STAMP_NS))


def _is_intact(path: Path | str, mode: int, size: int) -> bool:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return False
    return (status.st_mode, status.st_size, status.st_mtime_ns) == (stat.S_IFREG | mode, size, _STAMP_NS)


def written_to(hard_links: HardLinks) -> Iterator[str]:
    """The links whose content any process has changed. One that was replaced or removed harms nobody."""
    for path, inode in hard_links.items():
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if status.st_ino == inode and status.st_mtime_ns != _STAMP_NS:
                yield path


def _link(source: str, target: str, hard_links: HardLinks) -> None:
    try:
        os.link(source, target)
        hard_links[target] = os.lstat(target).st_ino
    except FileExistsError:
        os.unlink(target)
        _link(source, target, hard_links)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EMLINK, errno.EPERM, errno.ENOTSUP):
            raise
        Path(target).unlink(missing_ok=True)  # It may be a link into the cache.
        shutil.copy(source, target)
