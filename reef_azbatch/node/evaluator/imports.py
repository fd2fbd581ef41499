"""Imports from the driver what the node does not have: the modules beside the user's script."""

import importlib.util
import linecache
import pickle
import queue
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from reef_azbatch.node.evaluator.wire import Wire
from reef_azbatch.protocol.calls import Body, Kind


class DriverFinder:
    """The last finder to be asked, and its loader. `importlib.abc` would add a fifth to the start-up."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._asking = threading.Lock()
        self._asked = 0
        self._absent: set[str] = set()
        self.answers: queue.SimpleQueue[tuple[int, Body]] = queue.SimpleQueue()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in self._absent or not self._wire.is_ours:
            return None
        with self._asking:
            self._asked += 1
            self._wire.send(Kind.FIND_MODULE, self._asked, fullname.encode())
            # An import that was interrupted has left its answer behind.
            while (answer := self.answers.get())[0] != self._asked:
                pass
        if not answer[1]:
            self._absent.add(fullname)
            return None
        source, origin, is_package = pickle.loads(answer[1])
        loader: Any = self
        spec = ModuleSpec(fullname, loader, origin=origin, loader_state=source, is_package=is_package)
        spec.has_location = origin is not None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        source, origin = module.__spec__.loader_state, module.__spec__.origin
        if origin is not None:
            # So that tracebacks can show lines of a file that is not here.
            linecache.cache[origin] = (
                len(source),
                None,
                importlib.util.decode_source(source).splitlines(True),
                origin,
            )
            exec(compile(source, origin, "exec", dont_inherit=True), module.__dict__)
