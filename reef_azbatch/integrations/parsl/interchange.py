"""Parsl's interchange, which also hears from the provider that a worker pool is leaving or gone.

By itself it learns of a loss after two minutes without a heartbeat, and has no command for being told.
So the provider leaves an empty file for each such pool in a folder beside the interchange's log. The
interchange leaves one there for each pool that has joined.
"""

import contextlib
import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

from parsl.executors.high_throughput.interchange import Interchange

NOTICES = "notices"
JOINED, LEAVING, GONE = ".joined", ".leaving", ".gone"
LOOK_SECONDS = 0.2


class _Interchange(Interchange):
    _looked_at = 0.0
    _driver = os.getppid()

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._joined: set[bytes] = set()
        self._leaving: set[bytes] = set()

    def expire_bad_managers(self, interesting_managers: set[bytes], *args: Any, **kwargs: Any) -> None:
        if (now := time.monotonic()) - self._looked_at >= LOOK_SECONDS:
            self._looked_at = now
            if os.getppid() != self._driver:
                os._exit(0)  # The program ended without cleaning up, and nobody else would end this.
            for pool, record in self._ready_managers.items():
                notice = os.path.join(self.logdir, NOTICES, pool.decode())
                if pool not in self._joined:
                    self._joined.add(pool)
                    with contextlib.suppress(OSError):
                        Path(notice + JOINED).touch()
                if os.path.exists(notice + GONE):
                    record["last_heartbeat"] = 0.0
                elif os.path.exists(notice + LEAVING):
                    record["active"] = False
                    self._leaving.add(pool)
                elif pool in self._leaving:  # The eviction was called off.
                    record["active"] = True
                    self._leaving.remove(pool)
                    interesting_managers.add(pool)
        super().expire_bad_managers(interesting_managers, *args, **kwargs)


if __name__ == "__main__":
    _Interchange(**pickle.load(sys.stdin.buffer)).start()
