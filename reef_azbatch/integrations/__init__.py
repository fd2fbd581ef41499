"""Frameworks on Azure Batch, one package each, written against the public API. Each needs its extra."""

import importlib
from typing import Any

# How long after its announced time an eviction is taken to have been called off.
EVICTION_MARGIN_SECONDS = 30.0


def import_on_use(module: str, names: list[str], name: str) -> Any:
    """For a package's `__getattr__`, since nodes run modules of the package and need no driver."""
    if name not in names:
        raise AttributeError(f"module {module.rpartition('.')[0]!r} has no attribute {name!r}")
    return getattr(importlib.import_module(module), name)
