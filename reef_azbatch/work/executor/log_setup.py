"""The driver's logging set-up and warning filters, pickled for workers. Every call asks for both."""

import logging
import pickle
import warnings

from reef_azbatch.driver.cpython import emptied_when_levels_change
from reef_azbatch.protocol.calls import PICKLE_PROTOCOL
from reef_azbatch.protocol.logs import LogSetup
from reef_azbatch.protocol.warning_filters import Filter, with_names

_filters: tuple[list[Filter] | None, bytes] = None, b""


def current_filters() -> bytes:
    global _filters
    seen, pickled = _filters
    if warnings.filters != seen:
        seen = list(warnings.filters)
        _filters = seen, (pickled := pickle.dumps(with_names(seen), PICKLE_PROTOCOL))
    return pickled


def current_setup() -> bytes:
    root = logging.root
    cache = emptied_when_levels_change()
    # Nothing at all tells of a new handler, but most come with a level or with a new logger.
    counts = len(root.handlers), len(root.manager.loggerDict)
    found: dict[tuple[int, int], bytes] | None = cache.get(__name__)
    if not found or counts not in found:
        found = cache[__name__] = {}  # First, so that a change in the meantime is not missed.
        found[counts] = pickle.dumps(_read_setup(), PICKLE_PROTOCOL)
    return found[counts]


def _read_setup() -> LogSetup:
    root = logging.root
    setup = LogSetup({root.name: root.level}, root.manager.disable, {})
    for logger in (root, *root.manager.loggerDict.copy().values()):
        if isinstance(logger, logging.Logger):
            if logger.level:
                setup.levels[logger.name] = int(logger.level)
            if kinds := {type(each).__name__ for each in logger.handlers} - {"NullHandler"}:
                setup.handlers[logger.name] = frozenset(kinds)
    return setup
