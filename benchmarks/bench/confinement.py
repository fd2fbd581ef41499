"""Runs one trial in a fresh process, in a network namespace that has only loopback."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.targets import TRIALS

LIMIT_SECONDS = 600
# Everything that a trial started goes with its namespace.
CONFINE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
# A shell is the namespace's first process, so that the trial's own has ordinary signals.
AS_SECOND_PROCESS = ["sh", "-c", '"$@"; exit', "sh"]


class TrialFailed(Exception):
    pass


def measure(trial: str, contender: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="b", ignore_cleanup_errors=True) as home:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
        environment = {
            "HOME": home,
            "TMPDIR": home,
            "PATH": path,
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        command = [*CONFINE, *AS_SECOND_PROCESS, sys.executable, "-m", __name__, trial, contender]
        try:
            done = subprocess.run(
                command, env=environment, cwd=home, capture_output=True, text=True, timeout=LIMIT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise TrialFailed(f"It was still running after {LIMIT_SECONDS} s.") from None
        if done.returncode:
            raise TrialFailed(done.stderr[-4000:])
        return json.loads(Path(home, "figures.json").read_text())


def _measure_here(trial: str, contender: str) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Refusing to run where there is more of a network than loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    module, function = TRIALS[trial].function.split(".")
    figures = getattr(importlib.import_module(f"bench.{module}"), function)(contender)
    Path("figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    _measure_here(*sys.argv[1:])
