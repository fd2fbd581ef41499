"""Dask on Azure Batch. docs/dask.md is the guide.

The names are imported when first used, since nodes run modules of this package and need no driver.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reef_azbatch.integrations.dask.cluster import BatchCluster

__all__ = ["BatchCluster"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.cluster"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
