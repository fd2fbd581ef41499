"""Dask on Azure Batch. docs/dask.md is the guide."""

from functools import partial
from typing import TYPE_CHECKING

from reef_azbatch.integrations import import_on_use

if TYPE_CHECKING:
    from reef_azbatch.integrations.dask.cluster import BatchCluster

__all__ = ["BatchCluster"]
__getattr__ = partial(import_on_use, f"{__name__}.cluster", __all__)
