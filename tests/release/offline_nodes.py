"""A pool whose nodes can build a driver's environment without a package index."""

import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

sys.path.append(str(Path(__file__).parents[1] / "environment"))

from bare_nodes import BareNodes, rezip, wheel

__all__ = ["add_pool", "wheel"]


def add_pool(emulator, folder, **variables):
    """Its id is `bare`."""
    (wheelhouse := folder / "wheelhouse").mkdir(parents=True)
    for need in map(Requirement, metadata.requires("reef-azbatch")):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            rezip(str(need), wheelhouse)
    BareNodes(emulator, folder, wheelhouse, folder / "uv-cache").set(**variables)
