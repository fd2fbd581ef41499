"""A pool whose nodes can build a driver's environment without a package index."""

import sys
from pathlib import Path

import tomli

sys.path.append(str(Path(__file__).parents[1] / "environment"))

from bare_nodes import BareNodes, rezip, wheel

__all__ = ["add_pool", "wheel"]


def add_pool(emulator, folder, **variables):
    """Its id is `bare`."""
    (wheelhouse := folder / "wheelhouse").mkdir(parents=True)
    # An editable installation's record may be older than the checkout.
    pyproject = tomli.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    for need in pyproject["project"]["dependencies"]:
        rezip(need, wheelhouse)
    BareNodes(emulator, folder, wheelhouse, folder / "uv-cache").set(**variables)
