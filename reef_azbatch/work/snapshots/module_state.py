"""Finds what the user's program has set in its own modules, as with `config.RATE = 2`.

An evaluator imports those modules for itself, and what the import makes must stay the node's own: a device,
a path, a generator. So must what their functions keep there: a connection, a cache, a flag that set-up is
done. So a variable is sent once something outside its module has changed it, or once it differs from what the
source shows and the call cannot reach the code that writes it. A public number or text is sent in any case.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import logging
import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from reef_azbatch.protocol import by_value
from reef_azbatch.protocol.module_changes import ENTRIES, INSIDE, entries_of
from reef_azbatch.protocol.values import PLAIN_TYPES
from reef_azbatch.work.snapshots.code_names import names_in
from reef_azbatch.work.snapshots.holders import Imported
from reef_azbatch.work.snapshots.own_modules import OwnModules
from reef_azbatch.work.snapshots.pickles import Catalogue, Pickled
from reef_azbatch.work.snapshots.source_facts import Write, module_facts, uses_in, writes_in
from reef_azbatch.work.snapshots.variables import ABSENT, Variable, cannot_change

log = logging.getLogger(__name__)
_READS_ANY = {"getattr", "vars", "globals", "eval", "__dict__"}


class Reach(NamedTuple):
    """Words as `uses_in` gives them."""

    call: set[str]
    worker: set[str]  # With those of the top-level code that the call imports.
    driver: set[str]  # In the code that the program can reach and the call cannot.
    anywhere: set[str]
    written: set[str]  # The plain names that `driver` writes.


class Place:
    """A module, or a class in one. `changed` has the variables that are to be sent, by their plain names."""

    def __init__(self, source: Any, text: bytes, catalogue: Catalogue) -> None:
        self.source = source
        self.changed: dict[str, Variable] = {}
        self._refused: set[str] = set()
        self._left_at: dict[str, object] = {}  # The driver's content when workers began to write their own.
        self._catalogue = catalogue
        self._facts = module_facts(text)
        self._prefix = f"{source.__qualname__}." if isinstance(source, type) else ""
        self._seen = dict(vars(source))
        # Most classes have only methods, and a large project has thousands.
        self.is_watched = not self._prefix or any(map(_is_setting, self._seen, self._seen.values()))
        data = [name for name, value in self._seen.items() if name[:2] != "__" and not _is_code(value)]
        self.has_state = not self._prefix and bool(data or self._facts.literals or self._facts.self_set)
        for name, value in self._seen.items():
            literal = self._facts.literals.get(self._prefix + name, ABSENT)
            # A metaclass or a decorator may have made something else of a class's literal, as Enum does.
            comparable = type(literal) in PLAIN_TYPES and (type(value) in PLAIN_TYPES or not self._prefix)
            if comparable and (type(value) is not type(literal) or value != literal):
                self._note_rebound(name)

    @functools.cached_property
    def holder(self) -> Imported:
        return Imported(self.source, self._catalogue)

    def look(self) -> None:
        now, seen = vars(self.source), self._seen
        if len(now) != len(seen) or not all(map(operator.is_, list(now.values()), seen.values())):
            self._seen = dict(now)
            for name in {**seen, **self._seen}:
                if seen.get(name, ABSENT) is not self._seen.get(name, ABSENT):
                    self._note_rebound(name)

    def compare(self, reach: Reach) -> None:
        """Follow the globals that a worker could not bring to the driver's content by itself."""
        for name in self._seen.keys() & (self._facts.literals.keys() | reach.written):
            value, literal = self._seen[name], self._facts.literals.get(name, ABSENT)
            if name in self.changed or name[:2] == "__" or _is_equal(value, literal):
                continue
            word = f"{self.source.__name__}:{name}"
            writes = {"=" + word, "=" + name}
            if writes & reach.call and name not in self._left_at and literal is not ABSENT:
                self._left_at[name] = self._content_of(value)
            is_read = {word, "." + name} & reach.worker or (name[0] != "_" and _READS_ANY & reach.worker)
            if (writes & reach.anywhere and not is_read) or type(value) is ModuleType:
                continue
            if literal is ABSENT or writes & reach.worker or {"?" + word, "?" + name} & reach.anywhere:
                if writes & reach.driver:
                    self._warn(name, f"yours may have changed. Assign to {word.replace(':', '.')} to send it")
            elif name not in self._left_at or self._left_at[name] != self._content_of(value):
                self.follow(name, rebound=cannot_change(literal))

    def _content_of(self, value: Any) -> object:
        with contextlib.suppress(Exception):
            return Pickled(value, self._catalogue).digests
        return id(value)

    def follow(self, name: str, *, rebound: bool) -> None:
        known = self.changed.get(name)
        if known is None or (rebound and known.name != name):
            read = functools.partial(vars(self.source).get, name, ABSENT)
            self.changed[name] = Variable(self.holder.step.value, name if rebound else INSIDE + name, read)

    def fallback_for(self, variable: Variable, error: Exception) -> Variable | None:
        """It cannot be pickled. Of a dictionary or an object of the user's, the entries that can are sent."""
        name = variable.name.removeprefix(INSIDE)
        content = variable.read()
        has_entries = isinstance(content, dict) or self._catalogue.is_own(type(content).__module__)
        in_part = has_entries and variable.name.startswith(INSIDE)
        if not in_part or name in self._facts.literals:  # The worker's import makes no such entry.
            self._warn(name, f"yours cannot be pickled: {error}")
        if not in_part:
            return None
        read = functools.partial(_portable_entries, variable.read, self._catalogue)
        self.changed[name] = Variable(variable.holder, ENTRIES + name, read)
        return self.changed[name]

    def _warn(self, name: str, reason: str) -> None:
        if name not in self._refused:
            self._refused.add(name)
            log.warning("Workers keep their own %s.%s, and %s", self.source.__name__, name, reason)

    def _note_rebound(self, name: str) -> None:
        value, literal = self._seen.get(name), self._facts.literals.get(self._prefix + name)
        if name in self._facts.self_set or self._prefix:
            lazy = name in self._facts.self_set and type(literal) not in (int, float, str)
            wanted = _is_setting(name, value) and not lazy
        else:  # Importing a submodule binds it in its package.
            wanted = name[:2] != "__" and type(value) is not ModuleType
        if wanted:
            self.follow(name, rebound=True)


def _portable_entries(read: Callable[[], Any], catalogue: Catalogue) -> dict[Any, Any]:
    entries = {}
    for key, value in list(entries_of(read()).items()):
        with contextlib.suppress(Exception):
            Pickled((key, value), catalogue)
            entries[key] = value
    return entries


def _is_code(value: Any) -> bool:
    return issubclass(type(value), FunctionType | ModuleType | type)


def _is_equal(value: Any, literal: Any) -> bool:
    with contextlib.suppress(Exception):  # It may hold an array.
        return isinstance(value, type(literal)) and literal is not ABSENT and bool(value == literal)
    return False


def _is_setting(name: str, value: Any) -> bool:
    return name[:1] != "_" and type(value) in PLAIN_TYPES


def _words_of(item: Any) -> tuple[str, ...]:
    if type(item) is ModuleType:
        return ()
    if type(item) is FunctionType and item.__globals__.get("__name__") in by_value.SCRIPT_NAMES:
        return names_in(item.__code__).all
    return (f"{item.__module__}:{item.__qualname__.partition('.')[0]}",)


class ModuleState:
    def __init__(self, modules: OwnModules, catalogue: Catalogue) -> None:
        self._modules = modules
        self._catalogue = catalogue
        self._places: dict[str, tuple[object, dict[int, Place]]] = {}  # With each module's version.
        self._reach: dict[str, list[str]] = {}
        self._script: set[str] = set()  # Its words.
        self._reaches: dict[object, Reach] = {}
        self._read: object = None  # The modules and the script, as they were when last read.

    def changed(self, code: list[Any]) -> Iterator[tuple[Place, Variable]]:
        """The changed variables of every module that these functions, classes and modules lead to."""
        names = list(dict.fromkeys(name for item in code for name in self._modules_of(item)))
        if not names:
            return
        self._read_script()
        seen = set(names)
        for name in names:  # Which grows.
            names += (more := [other for other in self._imported_by(name) if other not in seen])
            seen.update(more)
        key = frozenset(word for item in code for word in _words_of(item)), frozenset(seen)
        for name in names:
            for place in self._places_in(name).values():
                if place.is_watched:
                    place.look()
                if place.has_state:  # Otherwise the project need not be parsed.
                    place.compare(
                        self._reaches.get(key) or self._reaches.setdefault(key, self._reach_of(*key))
                    )
                for variable in list(place.changed.values()) if place.changed else ():
                    yield place, variable

    def _reach_of(self, words: frozenset[str], modules: frozenset[str]) -> Reach:
        uses: dict[str, set[str]] = {}
        for name in self._modules.imported:
            for word, used in uses_in(name, self._modules.text_of(name)).items():
                uses.setdefault(word, set()).update(used)

        def closure(*found: str) -> set[str]:
            reached, new = set(found), set(found)
            while new := {each for word in new for each in uses.get(word, ())} - reached:
                reached |= new
            return reached

        call, tops = closure(*words), [f"{name}:" for name in modules]
        program = closure(*self._script, *(f"{name}:" for name in self._modules.imported.keys() - modules))
        driver = {each for word in program - call for each in uses.get(word, ())}
        written = {word[1:].rpartition(":")[2] for word in driver if word[:1] == "="}
        return Reach(call, closure(*words, *tops), driver, set().union(*uses.values()), written)

    def variables(self) -> Iterator[Variable]:
        for _, places in self._places.values():
            for place in places.values():
                yield from place.changed.values()

    def _modules_of(self, item: Any) -> Iterator[str]:
        names = [item.__name__ if type(item) is ModuleType else item.__module__]
        if type(item) is FunctionType and not by_value.can_be_imported(item):
            # It brings its own globals, but may import more as it runs.
            found = names_in(item.__code__)
            names = self._named({*found.all, *".".join(found.imports).split(".")}) if found.imports else []
        return (name for name in names if name in self._modules.imported)

    def _named(self, words: set[str] | frozenset[str]) -> list[str]:
        return [name for name in self._modules.imported if name.rpartition(".")[2] in words]

    def _imported_by(self, name: str) -> list[str]:
        if name not in self._reach:
            held = list(vars(self._modules.imported[name].module).values())
            homes = {value.__name__ for value in held if type(value) is ModuleType}
            words = module_facts(self._modules.text_of(name)).imports
            self._reach[name] = sorted({*self._named(words), *filter(self._catalogue.is_own, homes)})
        return self._reach[name]

    def _places_in(self, name: str) -> dict[int, Place]:
        module, _, version = self._modules.imported[name]
        if self._places.get(name, [None])[0] != version:
            classes = [
                value
                for value in list(vars(module).values())
                if issubclass(type(value), type)
                and value.__module__ == name
                and by_value.can_be_imported(value)
            ]
            text = self._modules.text_of(name)
            places = {id(source): Place(source, text, self._catalogue) for source in (module, *classes)}
            self._places[name] = version, places
        return self._places[name][1]

    def _read_script(self) -> None:
        script = vars(sys.modules["__main__"])
        cells = script.get("_ih") or ()  # IPython's.
        if (state := (self._modules.listing, len(cells))) != self._read:
            self._read = state
            self._reach.clear()
            self._reaches.clear()
            sources = [*cells, "".join(linecache.getlines(script.get("__file__") or ""))]
            self._script = set(re.findall(r"\w+", " ".join(sources)))
            for write in writes_in(sources, script.get("__package__")):
                self._follow(write)

    def _follow(self, write: Write) -> None:
        """Watch what the script writes to, if its path leads through the user's modules and classes."""
        path = write.path
        source: Any = sys.modules.get(path[0])
        for depth, name in enumerate(path[1:], start=2):
            home = getattr(source, "__name__" if type(source) is ModuleType else "__module__", None)
            if home not in self._modules.imported or not (place := self._places_in(home).get(id(source))):
                return
            source = vars(source).get(name, ABSENT)
            if depth == len(path) and write.rebinds:
                place.follow(name, rebound=True)
            elif not cannot_change(source):
                place.follow(name, rebound=False)
                return
