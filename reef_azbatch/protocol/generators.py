"""The global random generators belong to the process, so they are pickled by name and not by state.

`from random import random` names a method of one. A copy would repeat the same numbers on every worker.
"""

import importlib
from typing import Any

# In each module, a method of its generator that tests are unlikely to patch.
_METHODS = {"random": "getstate", "numpy.random.mtrand": "get_state"}


def own_generator(module: str) -> Any:
    return getattr(importlib.import_module(module), _METHODS[module]).__self__


def reduce_generator(value: object) -> Any:
    """For a pickler's `reducer_override`. Gives NotImplemented for all but a global generator."""
    module = type(value).__module__
    if module in _METHODS and value is own_generator(module):
        return own_generator, (module,)
    return NotImplemented
