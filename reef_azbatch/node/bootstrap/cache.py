"""What a node's tasks have built or downloaded, kept by content across jobs.

    <kind>-<key>/    an entry; share-locked by all who use it, and its modification time is its last use
        lock         held by the one task that is filling it
        content/     filled in place, since a virtual environment cannot be moved
        ready        made last and removed first: without it, the content counts for nothing
        failed       the job and the words of the latest installer that failed

Every lock is an flock, which ends with its holder.
"""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from reef_azbatch.node.bootstrap.plan import BootstrapFailed
from reef_azbatch.node.system import locks

KEPT_UNUSED = 4  # Of each kind.
KEPT_SECONDS = 7 * 86400
# Long enough for a job's queued tasks, and short enough that an index's outage does not doom the job.
FAILURE_SECONDS = 30


class InstallerFailed(BootstrapFailed):
    """Unlike an expired link, this would happen to any task that tried now."""


class Cache:
    def __init__(self, root: Path, job_id: str) -> None:
        self.root = root
        self._job_id = job_id

    @contextlib.contextmanager
    def use(self, kind: str, key: str, fill: Callable[[Path, int], None]) -> Iterator[Path]:
        """Yield an entry's content, which stays until the block ends, or through an `exec` within it.

        `fill` gets an empty folder, and the lock to pass to any child that could outlive this process.
        """
        entry = self.root / f"{kind}-{key[:20]}"
        pin = locks.pin_folder(entry)
        os.set_inheritable(pin, True)
        try:
            if not (entry / "ready").exists():
                self._fill(entry, fill)
            os.utime(entry)
            yield entry / "content"
        finally:
            os.close(pin)

    def trim(self, kind: str) -> bool:
        """Remove unused entries but for the latest few. Return whether any went."""
        entries = []
        for entry in self.root.glob(f"{kind}-*"):
            with contextlib.suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime, entry))
        unused, removed = 0, False
        for used, entry in sorted(entries, reverse=True):
            with contextlib.suppress(OSError), locks.unless_pinned(entry) as is_unused:
                unused += is_unused
                if is_unused and (unused > KEPT_UNUSED or time.time() - used > KEPT_SECONDS):
                    (entry / "ready").unlink(missing_ok=True)
                    shutil.rmtree(entry)
                    removed = True
        return removed

    def _fill(self, entry: Path, fill: Callable[[Path, int], None]) -> None:
        began, content, failed = time.time(), entry / "content", entry / "failed"
        with (entry / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if (entry / "ready").exists():
                    return
                self._repeat_failure(failed, began)
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(content)
                content.mkdir()
                try:
                    fill(content, lock.fileno())
                except Exception as error:
                    shutil.rmtree(content, ignore_errors=True)
                    if isinstance(error, InstallerFailed):
                        with contextlib.suppress(OSError):
                            failed.write_text(f"{self._job_id}\n{error}", encoding="utf-8")
                    raise
                (entry / "ready").touch()
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A daemon that a build left behind may share it.

    def _repeat_failure(self, failed: Path, began: float) -> None:
        if failed.exists():
            job_id, _, words = failed.read_text(encoding="utf-8", errors="replace").partition("\n")
            if words and failed.stat().st_mtime > began - (FAILURE_SECONDS if job_id == self._job_id else 0):
                raise InstallerFailed(words)
