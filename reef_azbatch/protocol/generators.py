"""The global random generators belong to the process, so they are pickled by name and not by state.

`from random import random` names a method of one. A copy would repeat the same numbers on every worker.
"""

import importlib
import sys
from typing import Any

_HOMES = {"random": "_inst", "numpy.random.mtrand": "_rand"}


def own_generator(module: str) -> Any:
    return getattr(importlib.import_module(module), _HOMES[module])


def reduce_generator(value: object) -> Any:
    """For a pickler's `reducer_override`. Gives NotImplemented for all but a global generator."""
    module = type(value).__module__
    if module in _HOMES and value is getattr(sys.modules.get(module), _HOMES[module], None):
        return own_generator, (module,)
    return NotImplemented
