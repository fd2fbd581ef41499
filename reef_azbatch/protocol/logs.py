"""How a log record travels from a worker to its driver, and what the worker knows of the driver's set-up."""

import logging
import os
import socket
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

# A worker that logs waits while the driver has yet to handle this much.
LOG_WINDOW_BYTES = 1 << 20
CONSOLE = "console"
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_STANDARD = {"datetime.date", "datetime.timedelta", "decimal.Decimal", "uuid.UUID"}
_DEEPEST = 6


class LogSetup(NamedTuple):
    levels: dict[str, int]  # Of the root, and of each logger that has its own.
    disabled: int  # As given to `logging.disable`.
    handlers: dict[str, frozenset[str]]  # For each logger that has any, the names of their classes.


class Record(NamedTuple):
    attributes: dict[str, Any]
    # Where the worker's own handlers have written it, or None if it has none.
    written_to: list[Hashable] | None


def handlers_of(logger: logging.Logger | None) -> Iterator[tuple[str, logging.Handler]]:
    """Those that the logger's records reach, each with the name of the logger that has it."""
    while logger:
        for handler in logger.handlers:
            yield logger.name, handler
        logger = logger.parent if logger.propagate else None


def destination(handler: logging.Handler) -> Hashable:
    """Equal for two handlers, in any processes, that write to the same place. None if that is not known."""
    if isinstance(handler, logging.FileHandler):
        try:
            file = os.stat(handler.baseFilename)
        except OSError:
            return None
        return socket.gethostname(), file.st_dev, file.st_ino
    consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return CONSOLE if isinstance(handler, logging.StreamHandler) and handler.stream in consoles else None


def plain_values(attributes: dict[str, Any]) -> dict[str, Any]:
    """The same, as values that load without any class of this process's."""
    return {name: value if type(value) in _PLAIN else _plain(value) for name, value in attributes.items()}


def as_text(value: object) -> str:
    try:
        return f"{value!s}"[:]  # A slice is never of a subclass.
    except Exception:
        return object.__repr__(value)


def _plain(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    try:
        if depth < _DEEPEST and isinstance(value, dict):
            return {_plain(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
        if depth < _DEEPEST and kind in (list, tuple, set, frozenset):
            return kind(_plain(item, depth + 1) for item in value)
        name = f"{kind.__module__}.{kind.__name__}"
        if name in _STANDARD:
            return value
        if name == "datetime.datetime":  # Its zone may be of any class.
            return kind.fromisoformat(value.isoformat())
        # NumPy's, for a format such as %(loss).2f. Whoever has such a number has imported the module.
        if (numbers := sys.modules.get("numbers")) and isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
    except Exception:
        pass
    return as_text(value)
