"""Runs one of the emulator's own modules as a child process."""

import sys
from pathlib import Path

# `-m` would let a stray `random.py` in the working folder stand in for the real one, and would not
# find a package that the parent imported from a plain checkout.
_BOOTSTRAP = """\
import sys
home = sys.argv[1]
sys.path[:] = [entry for entry in sys.path if entry]
if home not in sys.path: sys.path.insert(0, home)
from {package}.{module} import main
main(*sys.argv[2:])"""


def module_command(module: str, *arguments: str) -> list[str]:
    """A command that calls `main(*arguments)` in the emulator's module of that name."""
    code = _BOOTSTRAP.format(package=__package__.rpartition(".")[0], module=module)
    return [sys.executable, "-c", code, str(Path(__file__).absolute().parents[3]), *arguments]
