"""What the caches of input files and of environments have in common. Everything here blocks.

An entry is a folder that is named for its content. One process on the node builds it while the others
wait. It is pinned while in use, only an unpinned entry is evicted, and its modification time is its last use.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from reef_azbatch.node.system import locks
from reef_azbatch.node.system.guardian import remove_tree

LOCK_FILE = "lock"  # Held by whoever is building the entry.
READY_FILE = "ready"  # For content that cannot show by itself that it is whole.


class CacheEntry(ABC):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether the content is whole."""

    @abstractmethod
    def remove_unfinished(self) -> None:
        """Remove what a build that failed or was killed has left."""

    def pin(self) -> int:
        """Keep the entry from eviction until the descriptor is closed, and count this as a use."""
        descriptor = locks.pin_folder(self.folder)
        with contextlib.suppress(OSError):
            os.utime(self.folder)
        return descriptor

    def acquire(self, build: Callable[[int], None], while_waiting: Callable[[], None] | None = None) -> int:
        """Return the entry's pin once it is ready, calling `build` unless another process gets there first.

        `build` gets the lock, to pass to any child that could outlive this process.
        """
        with contextlib.ExitStack() as on_failure:
            pin = self.pin()
            on_failure.callback(os.close, pin)
            if not self.is_ready():
                with locks.lock_file(self.folder / LOCK_FILE, while_waiting) as lock:
                    self.remove_unfinished()
                    try:
                        if not self.is_ready():
                            build(lock)
                    finally:
                        self.remove_unfinished()
            on_failure.pop_all()
        return pin


def by_last_use(root: Path, pattern: str) -> list[tuple[float, Path]]:
    """The time of last use and the folder of each matching entry, the oldest first."""
    entries = []
    for folder in root.glob(pattern):
        with contextlib.suppress(OSError):
            entries.append((folder.stat().st_mtime, folder))
    return sorted(entries)


def evict(folder: Path) -> bool:
    """Remove an entry unless it is pinned, and return whether it went."""
    with contextlib.suppress(OSError), locks.unless_pinned(folder) as unused:
        if unused:
            (folder / READY_FILE).unlink(missing_ok=True)  # First, in case the removal is cut short.
            remove_tree(str(folder))
            return True
    return False
