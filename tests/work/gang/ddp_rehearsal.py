"""Runs the example on a new emulator, evicts the given rank's node if any, and passes on the output.

It runs in a network namespace with only loopback, because PyTorch looks up the names of its peers.
"""

import contextlib
import fcntl
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

from driving import CLI, PROJECT, child, job_states, until, variables

from reef_azbatch.testing import BatchEmulator

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

victim = sys.argv[1] if sys.argv[1:] else None
with socket.socket() as handle:
    fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
command = [
    *CLI,
    *["run", "--gang", "-n", "2", "--distinct-nodes", "--restarts", "1", "--checkpoint", "ckpt"],
    *["--file", str(PROJECT / "examples/ddp_train.py"), "sh", "-c"],
    # Until the eviction it trains without end, so that it cannot finish first. The restart has the real goal.
    'echo "on $AZ_BATCH_NODE_ID"; '
    f'if [ $REEF_RESTART = 0 ] && [ -n "{victim or ""}" ]; '
    "then set -- --pause 0.5 --save-every 2 --steps 100000; "
    'else set -- --steps 60; fi; exec python ddp_train.py "$@"',
]
with (
    contextlib.closing(BatchEmulator(Path("results"))) as emulator,
    child(command, env=variables(emulator.settings), stderr=subprocess.STDOUT) as run,
):
    nodes, saved = {}, set()
    for line in run.stdout:
        print(line, end="")
        if match := re.match(r"\[(\d)\] on (\S+)", line):
            nodes[match[1]] = match[2]
        if victim and len(saved) < 2 and (match := re.match(r"\[(\d)\] saved step", line)):
            saved.add(match[1])
            if len(saved) == 2:
                emulator.preempt(nodes[victim])
    assert run.wait() == 0
    assert job_states(emulator) == ["completed"]
    until(lambda: not emulator.processes() and not emulator.nodes())
    assert emulator.blobs("reef-outputs") == []
