"""Sends this process's log records to the driver, if the driver's levels let them through.

It takes over two methods of `Logger`. A handler on the root would miss the loggers that do not propagate, and
be removed by `dictConfig`; and a level that was set once would be undone by the next module to be imported.
"""

import contextlib
import logging
import pickle
from collections.abc import Callable, Hashable

from reef_azbatch.protocol.calls import PICKLE_PROTOCOL, Body
from reef_azbatch.protocol.logs import (
    CONSOLE,
    LogSetup,
    Record,
    as_text,
    destination,
    handlers_of,
    plain_values,
)

_FORMATTER = logging.Formatter()


class LogSender:
    """There can be one in a process.

    Args:
        send: If it raises, a warning or worse goes to stderr.
        stays: Picks the loggers whose records are handled here alone.
        prints: Whether what this process prints reaches the user.
    """

    def __init__(
        self,
        send: Callable[[bytes], None],
        stays: Callable[[logging.Logger], bool] = lambda _: False,
        prints: bool = True,
    ) -> None:
        self._send = send
        self._stays = stays
        self._prints = prints
        self._driver = LogSetup({logging.root.name: logging.WARNING}, logging.NOTSET, {})
        # While the driver's root has a handler, so does ours, and `basicConfig` does nothing here either.
        self._placeholder = logging.NullHandler()
        self._handle_here = logging.Logger.callHandlers
        logging.Logger.callHandlers = lambda logger, record: self._handle(logger, record)  # type: ignore[method-assign, assignment]
        logging.Logger.getEffectiveLevel = lambda logger: self._level_of(logger)  # type: ignore[method-assign, assignment]

    def follow(self, pickled: Body) -> None:
        """Take on the driver's set-up."""
        before, self._driver = self._driver, pickle.loads(pickled)
        root = logging.root
        if root.name in self._driver.handlers:
            root.addHandler(self._placeholder)
        else:
            root.removeHandler(self._placeholder)
        # This also makes every logger look up its level again.
        changed = self._driver.disabled != before.disabled
        logging.disable(self._driver.disabled if changed else root.manager.disable)

    def _level_of(self, logger: logging.Logger) -> int:
        """The driver's, unless a nearer logger has a level only here, or our root asks for more."""
        levels = self._driver.levels
        for name in _lineage(logger.name)[:-1]:
            here = logger if name == logger.name else logger.manager.loggerDict.get(name)
            if level := levels.get(name) or getattr(here, "level", 0):
                return level
        return min(levels[logging.root.name], logging.root.level)

    def _handle(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        if self._stays(logger):
            self._handle_here(logger, record)
            return
        driver, names = self._driver, _lineage(logger.name)
        wanted = record.levelno >= next(driver.levels[name] for name in names if name in driver.levels)
        own = [each for each in handlers_of(logger) if each[1] is not self._placeholder]
        if not self._prints:
            own = [each for each in own if destination(each[1]) != CONSOLE]
        written_to: list[Hashable] = []
        for name, handler in own:
            if record.levelno < handler.level:
                continue
            if destination(handler) == CONSOLE:
                # What it prints would appear beside what the driver's handlers print.
                if any(each in driver.handlers for each in names):
                    continue
            elif wanted and _has_twin(handler, driver.handlers.get(name, frozenset())):
                continue
            if handler.handle(record) and (place := destination(handler)):
                written_to.append(place)
        if wanted:
            try:
                self._send(
                    pickle.dumps(Record(_flatten(record), written_to if own else None), PICKLE_PROTOCOL)
                )
            except Exception:
                if logging.lastResort and CONSOLE not in written_to:
                    logging.lastResort.handle(record)


def _lineage(name: str) -> list[str]:
    """The name, those of its ancestors, and last the root's."""
    names = []
    while name and name != logging.root.name:
        names.append(name)
        name = name.rpartition(".")[0]
    return [*names, logging.root.name]


def _has_twin(handler: logging.Handler, drivers: frozenset[str]) -> bool:
    """A module that adds a handler does so in both processes, and only one is to send the mail."""
    is_local = type(handler) is logging.StreamHandler or isinstance(handler, logging.FileHandler)
    return not is_local and type(handler).__name__ in drivers


def _flatten(record: logging.LogRecord) -> dict[str, object]:
    """Its message and its exception become text, since the driver may lack their classes."""
    try:
        message = record.getMessage()
    except Exception as error:
        message = f"{as_text(record.msg)} (Its arguments {as_text(record.args)} failed: {as_text(error)})"
    trace = record.exc_text
    if record.exc_info and not trace:
        with contextlib.suppress(Exception):
            trace = _FORMATTER.formatException(record.exc_info)
    attributes = vars(record) | {"msg": message, "args": None, "exc_info": None, "exc_text": trace}
    attributes.pop("message", None)
    return plain_values(attributes)
