"""The script's namespaces, functions, closure cells and classes: how to make each, and what is in it."""

from __future__ import annotations

import abc
import functools
import marshal
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Protocol

from reef_azbatch.node.evaluator import script
from reef_azbatch.protocol import by_value
from reef_azbatch.protocol.by_value import REGISTERED
from reef_azbatch.protocol.calls import CACHE, IMPORT, MAKE, MEMBERS, SUBMODULES
from reef_azbatch.work.snapshots.code_names import contents_of, named_modules, names_in
from reef_azbatch.work.snapshots.pickles import Catalogue, Invocation, Pickled
from reef_azbatch.work.snapshots.variables import ABSENT, Step, Value, Variable

# Later versions' bytes depend on reference counts, so equal code would seem to differ.
STABLE_MARSHAL_VERSION = 2
# What libraries add to a class as it is made.
_GENERATED = ("__dataclass_", "__pydantic_", "__attrs_", "__annotations__", "__slotnames__", REGISTERED)
_METHOD_WRAPPERS = (classmethod, staticmethod, property, functools.cached_property)


class Holders(Catalogue, Protocol):
    def namespace_of(self, contents: dict[str, Any]) -> Namespace: ...

    def cell_of(self, cell: CellType) -> Cell: ...


class Holder:
    """It keeps its `source` alive, so that the source's `id` goes on meaning it."""

    def __init__(self, source: Any, making: Pickled, needs: Sequence[Holder] = ()) -> None:
        self.source = source
        self.needs: list[Holder] = [*making.holders, *needs]  # To be made first.
        self.imported = making.imported
        self.step = Step(None, MAKE, Value(making.chunks()))
        self.known: dict[str, Variable] = {}

    def __reduce__(self) -> Any:
        return script.holder, (self.step.value.number,)

    def variables(self) -> Iterable[Variable]:
        """The variables that a call needs whenever it needs this holder."""
        return ()

    def variable(self, name: str, read: Callable[[], Any], *, fixed: bool = False) -> Variable:
        if name not in self.known:
            self.known[name] = Variable(self.step.value, name, read, fixed=fixed)
        return self.known[name]

    def _variables_in(self, contents: Mapping[str, Any], names: Iterable[str]) -> list[Variable]:
        """A name that has never had a value here is a builtin, or the evaluator's own."""
        known = self.known
        return [
            known.get(name) or self.variable(name, functools.partial(contents.get, name, ABSENT))
            for name in names
            if name in contents or name in known
        ]


class Namespace(Holder):
    def __init__(self, contents: dict[str, Any], holders: Holders) -> None:
        # A function that came back from an evaluator has a copy of a few globals, under the same name.
        self.is_whole = "__spec__" in contents or "__loader__" in contents
        self.is_script = self.is_whole and contents.get("__name__") in by_value.SCRIPT_NAMES
        facts = {key: contents[key] for key in ("__name__", "__package__", "__file__") if key in contents}
        super().__init__(contents, Pickled(Invocation(script.make_namespace, self.is_script, facts), holders))

    def globals(self, names: Iterable[str]) -> list[Variable]:
        return self._variables_in(self.source, names)

    def binding_of(self, definition: Any) -> list[Variable]:
        """A call's own `pickle` and `multiprocessing` look for the script's definitions by name."""
        name = definition.__qualname__
        return self.globals([name]) if self.is_script and self.source.get(name) is definition else []


class Cell(Holder):
    def __init__(self, cell: CellType, holders: Holders) -> None:
        super().__init__(cell, Pickled(Invocation(CellType), holders))
        self.variable("cell_contents", functools.partial(contents_of, cell))

    def variables(self) -> Iterable[Variable]:
        return self.known.values()


class Function(Holder):
    def __init__(self, function: FunctionType, holders: Holders) -> None:
        self._code = function.__code__
        self._namespace = holders.namespace_of(function.__globals__)
        self._submodules: list[tuple[ModuleType, ...]] = [()]
        cells = tuple(map(holders.cell_of, function.__closure__ or ()))
        facts = {
            name: getattr(function, name) for name in ("__name__", "__qualname__", "__module__", "__doc__")
        }
        making = Invocation(script.make_function, _marshalled(self._code), self._namespace, cells, facts)
        super().__init__(function, Pickled(making, holders), (self._namespace, *cells))
        if function.__annotations__:
            self.variable("__annotations__", lambda: function.__annotations__, fixed=True)

    def variables(self) -> Iterable[Variable]:
        function, namespace = self.source, self._namespace
        names = names_in(function.__code__)
        if function.__code__ is not self._code:  # As after a notebook's autoreload.
            self.variable("__code__", functools.partial(getattr, function, "__code__"), fixed=True)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.variable(name, functools.partial(getattr, function, name))
        if function.__dict__:
            self._variables_in(function.__dict__, list(function.__dict__))
        if submodules := tuple(module for module in named_modules(function) if "." in module.__name__):
            held = self._submodules
            held[0] = held[0] if submodules == held[0] else submodules
            self.variable(SUBMODULES, lambda: held[0], fixed=True)
        found = namespace.globals(names.globals)
        if names.dynamic:  # It can read any, and must not find one as an earlier call left it.
            found += namespace.globals(list(namespace.known))
        return [*found, *self.known.values(), *namespace.binding_of(function)]


class CachedFunction(Holder):
    def __init__(self, cached: Any, holders: Holders) -> None:
        make, arguments = by_value.reduce_cached_function(cached)
        super().__init__(cached, Pickled(Invocation(make, *arguments), holders))
        self._seen: list[tuple[int, ...]] = [()]

    def cache_for(self, values: tuple[int, ...]) -> Variable:
        """The variable whose change empties an evaluator's cache: that was filled from other `values`."""
        seen = self._seen
        seen[0] = seen[0] if values == seen[0] else values
        return self.variable(CACHE, lambda: seen[0])


class Class(Holder):
    def __init__(self, cls: type, holders: Holders, script_namespace: Namespace) -> None:
        make, arguments, _ = by_value.take_apart(cls)
        ancestors = [
            base for base in (*cls.__mro__[1:], *type.mro(type(cls))) if not by_value.can_be_imported(base)
        ]
        self.is_global = (
            "<locals>" not in cls.__qualname__ and cls.__qualname__.split(".")[0] in script_namespace.source
        )
        making = Invocation(script.make_class, make, arguments, ancestors, self.is_global)
        super().__init__(cls, Pickled(making, holders), [script_namespace])
        self._script = script_namespace
        self._attributes = _Attributes(cls)
        if issubclass(cls, Enum):  # cloudpickle makes the members without what their `__init__` sets.
            members = {name: _public(vars(member)) for name, member in cls.__members__.items()}
            self.variable(MEMBERS, lambda: members, fixed=True)

    def variables(self) -> Iterable[Variable]:
        for name, value in self._attributes.now().items():
            if name not in self.known:
                fixed = name.startswith(_GENERATED) or isinstance(value, _METHOD_WRAPPERS)
                self.variable(name, functools.partial(self._attributes.get, name), fixed=fixed)
        return [*self.known.values(), *self._script.binding_of(self.source)]


class Imported(Holder):
    """One of the user's modules, or something in one, which an evaluator's own import makes."""

    def __init__(self, source: Any, locator: Invocation, holders: Catalogue) -> None:
        super().__init__(source, Pickled(locator, holders))
        self.imported, self.step = [], self.step._replace(name=IMPORT)


class _Attributes:
    """What cloudpickle would fill the class with, which is slow to work out."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._raw: dict[str, Any] = {}
        self._found: dict[str, Any] = {}
        self._registrations: object = None

    def now(self) -> dict[str, Any]:
        raw = vars(self._cls)
        registrations = isinstance(self._cls, abc.ABCMeta) and abc.get_cache_token()
        same = raw.keys() == self._raw.keys() and all(map(operator.is_, raw.values(), self._raw.values()))
        if not same or registrations != self._registrations:
            self._registrations = registrations
            self._raw, self._found = dict(raw), by_value.take_apart(self._cls)[2]
        return self._found

    def get(self, name: str) -> Any:
        if vars(self._cls).get(name, ABSENT) is not self._raw.get(name, ABSENT):
            self.now()
        return self._found.get(name, ABSENT)


def _public(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name[0] == name[-1] == "_"}


def _marshalled(code: CodeType) -> bytes:
    """cloudpickle would drop the file's name, which tracebacks need. Both sides run one version of Python."""
    return marshal.dumps(code, STABLE_MARSHAL_VERSION)
