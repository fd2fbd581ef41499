"""The places where the user's modules keep state: the modules, and their classes, objects and closures."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from enum import Enum
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from reef_azbatch.protocol.module_changes import ENTRIES, INSIDE, attributes_of, entries_of, locate, parts_of
from reef_azbatch.protocol.values import PLAIN_TYPES
from reef_azbatch.work.snapshots.holders import Imported
from reef_azbatch.work.snapshots.pickles import Catalogue, Invocation, can_pickle
from reef_azbatch.work.snapshots.source_facts import ModuleFacts
from reef_azbatch.work.snapshots.variables import ABSENT, Variable

# These keep all of an instance's state in its attributes.
_PLAIN_BASES = {"object", "ABC", "Generic", "Protocol", "SimpleNamespace", "Namespace", "_AttributeHolder"}
_CODE = (MethodType, ModuleType, type)
_DEEPEST = 8


def _is_code(kind: type) -> bool:
    return issubclass(kind, _CODE) or hasattr(kind, "__get__")  # As functions and properties have.


class Place:
    """Something with attributes, which a worker finds by the same `path` from the same module.

    `followed` has the variables that are sent, by their plain names.
    """

    def __init__(
        self,
        source: Any,
        path: tuple[str, ...],
        facts: ModuleFacts,
        catalogue: Catalogue,
        above: Place | None,
    ) -> None:
        self.source, self.path, self.facts, self.above = source, path, facts, above
        self.followed: dict[str, Variable] = {}
        self.rebound: set[str] = set()  # Since it was first seen.
        self.seen = attributes_of(source)
        self.plans: dict[object, Any] = {}  # What has been worked out from `seen`.
        self._catalogue = catalogue

    @property
    def locator(self) -> Invocation:
        return Invocation(locate, *self.path)

    @functools.cached_property
    def holder(self) -> Imported:
        return Imported(self.source, self.locator, self._catalogue)

    def look(self) -> None:
        now, seen = attributes_of(self.source), self.seen
        if len(now) != len(seen) or not all(map(operator.is_, now.values(), seen.values())):
            self.seen = now
            self.rebound |= {
                name for name in seen | now if seen.get(name, ABSENT) is not now.get(name, ABSENT)
            }
            self.plans.clear()

    def names(self) -> list[str]:
        """Of its data, and of whatever has been rebound. Importing a submodule binds it in its package."""
        data = [name for name, value in self.seen.items() if not _is_code(type(value))]
        rebound = [name for name in self.rebound if type(self.seen.get(name)) is not ModuleType]
        return [name for name in dict.fromkeys(data + rebound) if name[:2] != "__" and name[:5] != "_abc_"]

    def literal(self, name: str) -> Any:
        if type(self.source) is ModuleType:
            return self.facts.literals.get(name, ABSENT)
        if not isinstance(self.source, type):
            return ABSENT
        literal, value = (
            self.facts.literals.get(f"{self.source.__qualname__}.{name}", ABSENT),
            self.seen.get(name),
        )
        # A metaclass or a decorator may have made something else of it.
        return literal if type(value) in PLAIN_TYPES or isinstance(value, type(literal)) else ABSENT

    def words(self, name: str) -> set[str]:
        """Those by which source code may mean this attribute. See `uses`."""
        source = self.source
        if type(source) is ModuleType:
            return {f"{source.__name__}:{name}", name}
        if type(source) is CellType:
            assert self.above
            return {f"{self.above.source.__globals__['__name__']}^{self.path[-1][1:]}"}
        classes = (source if isinstance(source, type) else type(source)).__mro__
        return {name, "." + name, *(f"{each.__name__}.{name}" for each in classes)}

    def own_words(self) -> set[str]:
        return self.above.words(self.path[-1]) if self.above else {self.path[0].rpartition(".")[2]}

    def with_inner(self, met: set[int]) -> Iterator[Place]:
        """Itself and the places in it, but for those that hold no data and those that have been `met`."""
        if self.above is None or self.names() or type(self.source) is not FunctionType:
            yield self
        for name, part in parts_of(self.source).items() if len(self.path) < _DEEPEST else ():
            if id(part) not in met and self.is_place(part):
                met.add(id(part))
                yield from Place(part, (*self.path, name), self.facts, self._catalogue, self).with_inner(met)

    def is_place(self, value: Any) -> bool:
        kind, is_own = type(value), self._catalogue.is_own
        if kind is FunctionType:
            home = value.__globals__.get("__name__")
            return bool(value.__closure__ or value.__dict__) and is_own(home)
        if issubclass(kind, type):
            return value.__module__ == self.path[0] and not issubclass(value, Enum)
        if kind in (CellType, MethodType):
            return True
        return kind is not object and all(
            is_own(base.__module__) or base.__name__ in _PLAIN_BASES for base in kind.__mro__
        )

    def follow(self, name: str, *, rebound: bool) -> None:
        known = self.followed.get(name)
        if known is None or (rebound and known.name != name):
            read = functools.partial(self._read, name)
            self.followed[name] = Variable(self.holder.step.value, name if rebound else INSIDE + name, read)

    def follow_entries(self, variable: Variable) -> Variable | None:
        """It cannot be pickled. Of a dictionary or an object of the user's, the entries that can are sent."""
        name, content = variable.name.removeprefix(INSIDE), variable.read()
        has_entries = isinstance(content, dict) or self._catalogue.is_own(type(content).__module__)
        if not has_entries or name == variable.name:
            return None
        read = functools.partial(_portable_entries, variable.read)
        self.followed[name] = Variable(variable.holder, ENTRIES + name, read)
        return self.followed[name]

    def _read(self, name: str) -> Any:
        return attributes_of(self.source).get(name, ABSENT)


def _portable_entries(read: Callable[[], Any]) -> dict[Any, Any]:
    return dict(filter(can_pickle, list(entries_of(read()).items())))
