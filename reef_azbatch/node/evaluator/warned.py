"""Gives each call the warning filters that the driver had at `submit`, and sends on what they let through."""

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, TextIO

from reef_azbatch.protocol.calls import PICKLE_PROTOCOL, Body
from reef_azbatch.protocol.logs import as_text, plain_values
from reef_azbatch.protocol.warning_filters import Filter, Warned, name_of, with_classes, with_names


class WarningSender:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._defaults: list[Filter] = list(warnings.filters[len(sys.warnoptions) :])
        self._given = self._defaults  # Any others were set in this process.
        self._pickled: Body = b""
        self._left: list[Filter] | None = (
            None  # The filters as we left them, unless a warning has come since.
        )
        self._show_here = warnings.showwarning
        warnings.showwarning = self._show

    def before_loading(self, pickled: Body) -> None:
        """A filter that was set for one call must not fail the imports of the next."""
        if pickled is not self._pickled:
            self._install(self._defaults)
            self._left = None

    def before_calling(self, pickled: Body) -> None:
        if warnings.filters != self._left:
            self._install(with_classes(pickle.loads(pickled)))
            self._pickled, self._left = pickled, list(warnings.filters)

    def _install(self, given: list[Filter]) -> None:
        """Filters that were set here keep their place, unless the driver has them, as after an import."""
        known = with_names(given)
        before: list[Filter] = []
        after: list[Filter] = []
        side = before
        for each in warnings.filters:
            if any(each is earlier for earlier in self._given):
                side = after
            elif any(named not in known for named in with_names([each])):
                side.append(each)
        # This also forgets which warnings have been shown. The driver decides about repeats between calls.
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters[:] = [*before, *given, *after]
        self._given = given

    def _show(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        self._left = None
        if file is None:
            with contextlib.suppress(Exception):
                names = [name_of(each) for each in category.__mro__ if issubclass(each, Warning)]
                attributes = plain_values(getattr(message, "__dict__", {}))
                warned = Warned(as_text(message), names, attributes, filename, lineno, _module_of(filename))
                self._send(pickle.dumps(warned, PICKLE_PROTOCOL))
                return
        self._show_here(message, category, filename, lineno, file, line)


def _module_of(filename: str) -> str:
    """Filters match its name, which `showwarning` is not told."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else filename.removesuffix(".py")
