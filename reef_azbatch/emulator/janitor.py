"""Removes the emulator's traces: at a normal exit, or from outside after it was killed."""

import contextlib
import os
import subprocess
from pathlib import Path

from reef_azbatch.emulator.blob.disk import remove_tree, rescue_blobs
from reef_azbatch.emulator.common.children import module_command
from reef_azbatch.emulator.nodes.processes import Origin, kill_all


def start_janitor(root: Path, keep_container: str | None) -> "subprocess.Popen[bytes]":
    """Start a process that waits for this one to die, and then tidies up if that is still needed."""
    # A shell does the waiting, since a second interpreter would slow every start for a rare case.
    wait_then_run = 'read -r line; [ -d "$0" ] && exec "$@"'
    command = module_command("janitor", str(root), keep_container or "")
    return subprocess.Popen(
        ["/bin/sh", "-c", wait_then_run, str(root), *command], stdin=subprocess.PIPE, start_new_session=True
    )


def remove_files(root: Path, keep_container: str | None) -> None:
    if keep_container and (rescued := rescue_blobs(root, keep_container)):
        with contextlib.suppress(OSError):  # Whoever read our stderr may be gone.
            os.write(2, os.fsencode(f"Results that were never collected are kept in {rescued}\n"))
    remove_tree(root)


def main(root: str, keep_container: str) -> None:
    # The tasks' parent is dead, so they can be anywhere in the process tree.
    kill_all(lambda: Origin(marks=(root,), folders=(root,)).find(everywhere=True))
    remove_files(Path(root), keep_container)
