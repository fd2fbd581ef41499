"""Hands a worker's log records and warnings to the driver's own `logging` and `warnings`."""

import functools
import logging
import pickle
import sys
import warnings
from collections.abc import Iterator
from typing import Any, cast

from reef_azbatch.protocol.calls import Body
from reef_azbatch.protocol.logs import Record, destination, handlers_of
from reef_azbatch.protocol.warning_filters import ByName, Name, Warned, name_of

log = logging.getLogger(__name__)

# By module, the warnings that have been shown, as each module here has in `__warningregistry__`.
_shown: dict[str, dict[Any, Any]] = {}


def deliver(worker: str, pickled: Body) -> None:
    """This runs the user's handlers, so hold no lock."""
    try:
        sent = pickle.loads(pickled)
        if isinstance(sent, Record):
            _log(worker, sent)
        else:
            _warn(worker, sent)
    except BaseException:  # A handler may raise anything, and later records must still come.
        try:
            log.exception("A record or warning from worker %s could not be handled.", worker)
        except BaseException as error:
            print(f"reef-azbatch: a log handler raised {error!r}.", file=sys.stderr)


def _log(worker: str, sent: Record) -> None:
    given = sent.attributes
    logger = logging.getLogger(given["name"])
    if not logger.isEnabledFor(given["levelno"]):
        return
    record = logger.makeRecord(
        logger.name, given["levelno"], given["pathname"], given["lineno"], "", (), None
    )
    since_start = record.relativeCreated + 1000 * (given["created"] - record.created)
    vars(record).update(given, msg=f"[{worker}] {given['msg']}", args=(), relativeCreated=since_start)
    vars(record).setdefault("worker", worker)
    if sent.written_to:
        if logger.filter(record):
            for _, handler in handlers_of(logger):
                if record.levelno >= handler.level and destination(handler) not in sent.written_to:
                    handler.handle(record)
    elif (
        sent.written_to is None or logger.hasHandlers()
    ):  # The last resort is for one with no handler at all.
        logger.handle(record)


def _warn(worker: str, sent: Warned) -> None:
    category = _category(sent.categories)
    text = f"{sent.text} [{worker}]"  # At the end, since filters match the start.
    warning = category.__new__(category)  # Its constructor may take anything.
    BaseException.__init__(warning, text)
    vars(warning).update({"worker": worker} | sent.attributes)
    # The mark must not make the same warning from another worker count as a new one.
    shown = _shown.setdefault(sent.module, {})
    bare, marked = (sent.text, category, sent.line), (text, category, sent.line)
    if bare in shown:
        shown[marked] = True
    try:
        warnings.warn_explicit(warning, category, sent.filename, sent.line, sent.module, shown)
    except category:
        # The filter "error" did not apply to the call, and it is too late to raise there.
        warnings.showwarning(warning, category, sent.filename, sent.line)
    if shown.pop(marked, False):
        shown[bare] = True


def _category(names: list[Name]) -> type[Warning]:
    """Its own if the driver has that already. A warning is not worth importing a package for."""
    nearest: Any = next(filter(None, map(_find, names)), Warning)
    if name_of(nearest) == names[0] and nearest.__str__ is BaseException.__str__:
        return cast(type[Warning], nearest)
    return _stand_in(names[0], nearest)


@functools.cache
def _stand_in(name: Name, base: type) -> type[Warning]:
    members = {"__module__": name[0], "__str__": BaseException.__str__, "_stands_in": True}
    return type(name[1], (base,), members)


def _find(name: Name) -> type[Warning] | None:
    found = getattr(sys.modules.get(name[0]), "__dict__", {}).get(name[1])
    if isinstance(found, type) and issubclass(found, Warning):
        return found
    # One that is defined in a class or a function.
    real = (each for each in _descendants(Warning) if not hasattr(each, "_stands_in"))
    return next((each for each in real if name_of(each) == name and not isinstance(each, ByName)), None)


def _descendants(category: type[Warning]) -> Iterator[type[Warning]]:
    for child in reversed(category.__subclasses__()):
        yield child
        yield from _descendants(child)
