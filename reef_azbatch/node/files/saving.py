"""Stores a folder of a running process again and again, since a node can go without notice."""

import asyncio
import contextlib
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, cast

from reef_azbatch.node.files.storage import Storage
from reef_azbatch.node.files.uploads import Upload
from reef_azbatch.node.system.messages import Explained, describe, log
from reef_azbatch.node.system.threads import Threads
from reef_azbatch.protocol import archive

SHORTEST_PAUSE_SECONDS = 1.0
# A file that changes within this time is still being written.
STILL_SECONDS = 0.5
# The pause after an upload, as a multiple of its length, so that the work keeps most of the disk and network.
PAUSE_FACTOR = 4

Stamps = dict[str, tuple[int, int, int]]


async def keep_saving(storage: Storage, work: Path, name: str, blob: str) -> None:
    """Runs until it is cancelled. `name` is the folder's path in the working folder `work`."""
    thread, over = Threads(1), threading.Event()
    saved: Stamps | None = None
    pause = 0.0
    try:
        while True:
            stamps = await thread.run(_stamps, work, name)
            if saved is None:
                saved = stamps  # What it started with, which the driver has.
            elif stamps != saved:
                began = time.monotonic()
                try:
                    saved = await thread.run(_save, storage, work, name, blob, over) or saved
                except (Explained, OSError) as error:
                    log(f"Could not save {name}: {describe(error)}")
                pause = PAUSE_FACTOR * (time.monotonic() - began - STILL_SECONDS)
            await asyncio.sleep(max(SHORTEST_PAUSE_SECONDS, pause))
            pause = 0.0
    finally:
        over.set()


def _save(storage: Storage, work: Path, name: str, blob: str, over: threading.Event) -> Stamps | None:
    """Returns what was stored. Hard links keep each file as it was, also if the process replaces it."""
    with tempfile.TemporaryDirectory(dir=work.parent) as scratch:
        copy = Path(scratch)
        with contextlib.suppress(shutil.Error, FileNotFoundError):  # A file has just been renamed or removed.
            shutil.copytree(work / name, copy / name, symlinks=True, copy_function=os.link)
            stamps = _stamps(copy, name)
            if over.wait(STILL_SECONDS) or _stamps(copy, name) != stamps:
                return None
            upload = Upload(storage, blob)
            archive.pack(((path, copy / path) for path in (name, *stamps)), cast(IO[bytes], upload))
            if not over.is_set() and _stamps(copy, name) == stamps:
                upload.commit()
                return stamps
    return None


def _stamps(root: Path, name: str) -> Stamps:
    """Of the regular files and the folders in it."""
    stamps = {}
    for top, folders, files in os.walk(root / name):
        for path in (Path(top, entry) for entry in folders + files):
            with contextlib.suppress(OSError):
                if not path.is_symlink() and (path.is_file() or path.is_dir()):
                    status = path.stat()
                    stamp = (
                        (status.st_ino, status.st_size, status.st_mtime_ns) if path.is_file() else (0, 0, 0)
                    )
                    stamps[path.relative_to(root).as_posix()] = stamp
    return stamps
