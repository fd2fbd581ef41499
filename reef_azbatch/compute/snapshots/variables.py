"""Tells whether a variable has changed, and keeps variables that share an object sharing it.

A model and its optimiser are two globals with the same parameters inside. Whichever is pickled first owns
those objects, and the other's pickle links to them.
"""

from __future__ import annotations

import logging
import pickle
import weakref
from collections.abc import Callable, Iterable
from enum import Enum
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

from reef_azbatch.compute.snapshots.pickles import Catalogue, Chunk, Numbered, Pickled
from reef_azbatch.protocol import by_value
from reef_azbatch.protocol.generators import reduce_generator
from reef_azbatch.protocol.values import PLAIN_TYPES

ABSENT: Any = object()
_UNREAD: Any = object()
_UNSHARED = {*PLAIN_TYPES, tuple, frozenset, pickle.PickleBuffer}
_KNOWN_BY_NAME = (ModuleType, Enum, logging.Logger)
Objects = dict[int, tuple[int, Any]]


class Value(Numbered):
    """With no chunks, the variable has been deleted."""

    __slots__ = ("chunks", "links")

    def __init__(self, chunks: tuple[Chunk, ...], links: tuple[Value, ...] = ()) -> None:
        super().__init__()
        self.chunks, self.links = chunks, links


class Step(NamedTuple):
    """As in a `Recipe`."""

    holder: Value | None
    name: str
    value: Value


class Link(NamedTuple):
    owner: Variable
    value: Value
    objects: Objects


class Variable:
    """One attribute of a holder, as it was when last looked at.

    Args:
        holder: The value that makes the holder.
        fixed: Only rebinding changes it.
    """

    def __init__(self, holder: Value, name: str, read: Callable[[], Any], *, fixed: bool = False) -> None:
        self.holder, self.name, self.read = holder, name, read
        self._fixed = fixed
        self.step = Step(holder, name, Value(()))
        self.content = _UNREAD
        self.frozen = False  # It cannot change unless it is rebound.
        self.digests: list[bytes] = []  # Of the content pickled by itself.
        self.holders: list[Any] = []
        self.imported: list[Any] = []
        self.objects: Objects = {}  # Those that it owns.
        self.links: list[Link] = []
        self.size = 0
        self._identity: object = None

    def note(self, content: Any, pickled: Pickled | None) -> None:
        self.content, self.frozen = content, self._fixed or cannot_change(content)
        self.digests, self.holders, self.imported = (
            (pickled.digests, pickled.holders, pickled.imported) if pickled else ([], [], [])
        )
        if type(content) is ModuleType:
            self.imported = []  # The code that reads it says which of its names it needs.

    def store(self, pickled: Pickled | None) -> None:
        """The value stays the same one if an evaluator would load the same from it."""
        chunks, links = pickled.chunks() if pickled else (), tuple(link.value for link in self.links)
        # After a reload, the same names stand for other functions.
        identity = pickled and pickled.digests, links, self.imported
        if identity != self._identity:
            self.step, self._identity = Step(self.holder, self.name, Value(chunks, links)), identity
        self.size = sum(len(chunk.data) for chunk in chunks)

    def read_again(self) -> None:
        self.content, self.objects = _UNREAD, {}

    def let_go(self) -> None:
        """Keep nothing of a content that the user has dropped."""
        self.read_again()
        self.step, self._identity = Step(self.holder, self.name, Value(())), None
        self.links, self.size = [], 0


class Comparison:
    """One look at the variables, in which each is pickled at most once unless it has changed."""

    def __init__(self, catalogue: Catalogue, owners: weakref.WeakSet[Variable]) -> None:
        self._catalogue = catalogue
        self._owners = owners
        self._current: dict[Variable, bool] = {}
        self._pickled: dict[Variable, Pickled] = {}
        self.found_change = False

    def update(self, variable: Variable) -> None:
        """Raises whatever pickling its content does."""
        content = variable.read()
        if self._is_current(variable, content):
            return
        pickled, self.found_change = None, True
        if content is not ABSENT:
            pickled = self._pickled.pop(variable, None) or Pickled(content, self._catalogue)
        variable.note(content, pickled)
        variable.links = []
        try:
            variable.store(
                self._share(variable, pickled) if pickled and not cannot_change(content) else pickled
            )
        except BaseException:
            variable.read_again()
            raise
        self._current[variable] = True

    def _is_current(self, variable: Variable, content: Any) -> bool:
        if content is variable.content and variable.frozen and not variable.links:
            return True
        if (known := self._current.get(variable)) is None:
            known = self._current[variable] = content is variable.content and self._is_unchanged(variable)
            if not known:
                variable.read_again()
        return known

    def _is_unchanged(self, variable: Variable) -> bool:
        if not variable.frozen:
            try:
                pickled = Pickled(variable.content, self._catalogue)
            except Exception:
                return False  # Whoever needs it meets the error again.
            self._pickled[variable] = pickled
            if pickled.digests != variable.digests:
                return False
        return all(
            owner.step.value is value and owner.objects is objects and self._is_current(owner, owner.read())
            for owner, value, objects in variable.links
        )

    def _share(self, variable: Variable, pickled: Pickled) -> Pickled:
        objects = pickled.objects()
        places: dict[int, tuple[int, int]] = {}
        for owner in list(self._owners):
            shared = owner.objects.keys() & objects.keys()
            shared = shared and _with_identity(shared, objects, self._catalogue) - places.keys()
            if shared and self._is_current(owner, owner.read()):
                places |= {key: (len(variable.links), owner.objects[key][0]) for key in shared}
                variable.links.append(Link(owner, owner.step.value, owner.objects))
        if places:
            pickled = Pickled(variable.content, self._catalogue, places)
            objects = pickled.objects()
        variable.objects = {key: found for key, found in objects.items() if type(found[1]) not in _UNSHARED}
        self._owners.add(variable)
        return pickled


def cannot_change(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(cannot_change, value))
    if kind in PLAIN_TYPES or kind is ModuleType or value is ABSENT:
        return True
    return by_value.is_definition(value) or is_plain_builtin(value)


def is_plain_builtin(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)


def _with_identity(keys: Iterable[int], objects: Objects, catalogue: Catalogue) -> set[int]:
    """Those for which it matters that there is one and not two. Unrelated values share many others."""
    found = {key for key in keys if has_identity(objects[key][1], catalogue)}
    if found:  # Each pandas table holds a list that belongs to its class.
        classes = [item for _, item in objects.values() if issubclass(type(item), type)]
        bases = {base for cls in classes for base in cls.__mro__ if not _is_users(base, catalogue)}
        found -= {id(constant) for base in bases for constant in vars(base).values()}
    return found


def has_identity(value: Any, catalogue: Catalogue) -> bool:
    if cannot_change(value) or isinstance(value, _KNOWN_BY_NAME):
        return False
    if reduce_generator(value) is not NotImplemented:
        return False
    if _is_users(type(value), catalogue):
        return True
    try:
        by_identity = hash(value) in (object.__hash__(value), id(value))
        return by_identity and not isinstance(value.__reduce__(), str)  # As a compiled function's is.
    except Exception:
        return True


def _is_users(cls: type, catalogue: Catalogue) -> bool:
    return catalogue.is_own(cls.__module__) or not by_value.can_be_imported(cls)
