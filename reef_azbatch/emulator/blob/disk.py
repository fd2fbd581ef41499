"""The emulator's temporary folder: where blobs are kept in it, and how it is emptied."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from urllib.parse import quote

# Blob names need not be valid file names, so files are named by hash. This list of the names lets the
# janitor rescue results when the emulator's memory is gone.
_NAMES = "names.jsonl"
# A deeper folder is moved up before it is removed, since the system limits the length of a path.
_MAX_INNER_PATH = 400


def container_folder(root: Path, container: str) -> Path:
    return root / "blobs" / container


def blob_file(folder: Path, name: str) -> Path:
    return folder / hashlib.sha256(name.encode()).hexdigest()


def record_blob_name(folder: Path, name: str) -> None:
    with (folder / _NAMES).open("a") as names:
        names.write(json.dumps(name) + "\n")


def rescue_blobs(root: Path, container: str) -> Path | None:
    """Move a container's blobs out of `root`, under their own names. None if there were none."""
    folder = container_folder(root, container)
    if not (folder / _NAMES).exists():
        return None
    names = {json.loads(line) for line in (folder / _NAMES).read_text().split("\n")[:-1]}
    files = {name: file for name in sorted(names) if (file := blob_file(folder, name)).exists()}
    if not files:
        return None
    destination = Path(tempfile.mkdtemp(prefix="reef-azbatch-results-", dir=root.parent))
    for name, file in files.items():
        if not _move_within(file, destination, name):
            file.rename(destination / f"{quote(name, safe='')[-200:]}.{file.name[:8]}")
    return destination


def _move_within(file: Path, folder: Path, name: str) -> bool:
    if {"", ".", ".."} & set(name.split("/")):
        return False
    try:
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            return False  # Another name differs only in case, and this file system ignores case.
        file.rename(target)
    except (OSError, ValueError):  # Too long, or both `a` and `a/b` are blobs.
        return False
    return True


def remove_tree(folder: Path) -> None:
    """Remove a folder, if it is there, however deep, and even where its contents are read-only."""
    if folder.is_symlink():  # It may lead to something that is not ours.
        return
    with contextlib.suppress(OSError):
        folder.chmod(0o700)
    pending, emptied = [str(folder)], []
    while pending:
        emptied.append(current := pending.pop())
        with contextlib.suppress(OSError), os.scandir(current) as entries:
            for entry in list(entries):
                with contextlib.suppress(OSError):
                    if not entry.is_dir(follow_symlinks=False):
                        os.unlink(entry)
                        continue
                    os.chmod(path := entry.path, 0o700)
                    if len(path) - len(str(folder)) > _MAX_INNER_PATH:
                        os.rename(path, path := os.path.join(folder, os.urandom(8).hex()))
                    pending.append(path)
    for path in reversed(emptied):
        with contextlib.suppress(OSError):
            os.rmdir(path)
