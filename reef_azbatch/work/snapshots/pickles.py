"""Pickles a value into chunks that are known by their content."""

from __future__ import annotations

import gc
import itertools
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

import xxhash

from reef_azbatch.protocol import by_value
from reef_azbatch.protocol.calls import PICKLE_PROTOCOL
from reef_azbatch.protocol.module_changes import locate
from reef_azbatch.protocol.values import PLAIN_TYPES, flat

# Bytes or an array this large are a chunk by themselves, so that a change beside them does not resend them.
OWN_CHUNK_BYTES = 256 << 10
_UNSHARED = {*PLAIN_TYPES, tuple, frozenset, pickle.PickleBuffer}
# Shared by all evaluators, since a call can be resumed in any.
_numbers = itertools.count(1)
_chunks: weakref.WeakValueDictionary[bytes, Chunk] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Numbered:
    """Something that evaluators keep for as long as the driver does."""

    number: int = field(init=False, default_factory=_numbers.__next__)


@dataclass(eq=False)
class Chunk(Numbered):
    data: bytes = field(repr=False)


class Invocation:
    """Is unpickled by calling the function."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class Catalogue(Protocol):
    def holder_of(self, definition: Any) -> Any:
        """The holder of a function or class that cannot be imported."""

    def home_of(self, marker: object) -> tuple[str, str] | None:
        """The module of the user's that has this bare object as a global, and its name there."""

    def is_own(self, module: object) -> bool:
        """Whether this is the name of one of the user's own modules."""


class Pickler(by_value.Pickler):
    """Only refers to the script's functions and classes, and notes which of the user's code it has met."""

    def __init__(self, file: Any, catalogue: Catalogue) -> None:
        super().__init__(file, PICKLE_PROTOCOL)
        self._catalogue = catalogue
        self.holders: list[Any] = []
        self.imported: list[Any] = []  # The user's own modules, and functions and classes in those.

    def reducer_override(self, value: Any) -> Any:
        if by_value.is_definition(value):
            if not by_value.can_be_imported(value):
                self.holders.append(holder := self._catalogue.holder_of(value))
                return holder.__reduce__()
            if self._catalogue.is_own(getattr(value, "__module__", None)):
                self.imported.append(value)
        elif type(value) is object and (home := self._catalogue.home_of(value)):
            return locate, home  # As `MISSING = object()`, which is told by its identity.
        elif type(value) is ModuleType and self._catalogue.is_own(value.__name__):
            self.imported.append(value)
        return super().reducer_override(value)


class _LinkingPickler(Pickler):
    places: dict[int, tuple[int, int]]

    def persistent_id(self, value: Any) -> tuple[int, int] | None:
        return self.places.get(id(value))


class _Pieces:
    """A file that copies no large buffer."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self._small: list[Any] = []

    def write(self, data: Any) -> None:
        if len(data := flat(data)) < OWN_CHUNK_BYTES:
            self._small.append(data)
        else:
            self.flush()
            self.pieces.append(data)

    def flush(self) -> None:
        if self._small:
            self.pieces.append(b"".join(self._small))
            self._small = []


def check_whole(value: Any) -> None:
    """Raises whatever pickling does, also for what the functions in it refer to."""
    by_value.Pickler(_Pieces(), PICKLE_PROTOCOL).dump(value)


def can_pickle(value: Any) -> bool:
    try:
        check_whole(value)
    except Exception:
        return False
    return True


class Pickled:
    """A value as it is now. `places` stand in for objects, by their `id`, that another pickle holds."""

    def __init__(
        self, value: Any, catalogue: Catalogue, places: dict[int, tuple[int, int]] | None = None
    ) -> None:
        file = _Pieces()
        self._pickler = (_LinkingPickler if places else Pickler)(file, catalogue)
        self._pickler.places = places
        self._pickler.dump(value)
        file.flush()
        self._pieces = file.pieces
        self.holders, self.imported = self._pickler.holders, self._pickler.imported
        self.digests = [xxhash.xxh3_128_digest(piece) for piece in self._pieces]

    def chunks(self) -> tuple[Chunk, ...]:
        """Call this before the value can change. It copies only what no chunk holds yet."""
        return tuple(
            _chunks.get(digest) or _chunks.setdefault(digest, Chunk(bytes(piece)))
            for digest, piece in zip(self.digests, self._pieces, strict=True)
        )

    def objects(self) -> dict[int, tuple[int, Any]]:
        """What the pickle holds that may be mutable, by `id`, each with an unpickler's number for it."""
        collecting = gc.isenabled()
        gc.disable()  # A million new tuples would have the collector go through the heap again and again.
        try:
            memo = self._pickler.memo.copy()
            return {key: found for key, found in memo.items() if type(found[1]) not in _UNSHARED}
        finally:
            if collecting:
                gc.enable()
