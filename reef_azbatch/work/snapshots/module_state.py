"""Finds what the user's program has changed in its own modules, as with `config.configure(depth=3)`.

An evaluator imports those modules for itself, and what the import makes must stay the node's own: a device,
a path, a generator. So must what a module sets up on first use, such as a connection. Other state is sent.
Nothing shows what an import left behind before the first call, so a variable counts as changed if it differs
from the value in the source or, where that is computed, if the program has code that can write it.
"""

from __future__ import annotations

import contextlib
import linecache
import logging
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from reef_azbatch.environment.own_modules import OwnModules
from reef_azbatch.protocol import by_value
from reef_azbatch.protocol.module_changes import INSIDE
from reef_azbatch.protocol.values import PLAIN_TYPES
from reef_azbatch.work.snapshots.code_names import names_in
from reef_azbatch.work.snapshots.pickles import Catalogue, can_pickle
from reef_azbatch.work.snapshots.places import Place
from reef_azbatch.work.snapshots.reach import Block, Reach
from reef_azbatch.work.snapshots.source_facts import module_facts
from reef_azbatch.work.snapshots.uses import SCRIPT, merged, uses_in
from reef_azbatch.work.snapshots.variables import ABSENT, Variable, cannot_change

log = logging.getLogger(__name__)
_CONTAINERS = (dict, list, set, deque, bytearray)
_GENERATORS = ("Random", "SystemRandom", "RandomState", "Generator")


class Slot(NamedTuple):
    """An attribute that one call's workers need, if it has changed."""

    place: Place
    name: str
    literal: Any  # What it holds unless it has changed. ABSENT if it is to be taken as changed.
    rebinds: bool
    blocks: list[Block]  # Those that write it.
    is_needed: bool  # A worker could not come to the driver's value, so one that cannot be sent is reported.

    @property
    def value(self) -> Any:
        return self.place.seen.get(self.name, ABSENT)

    def has_changed(self) -> bool:
        value, literal = self.value, self.literal
        with contextlib.suppress(Exception):  # It may hold an array.
            return literal is ABSENT or not isinstance(value, type(literal)) or not bool(value == literal)
        return True

    def is_in(self, words: set[str], signs: Iterable[str]) -> bool:
        return _is_written(self.place.words(self.name), words, signs)


def _is_written(words: set[str], writes: set[str], signs: Iterable[str] = "=+") -> bool:
    return any(sign + word in writes for word in words for sign in signs)


def _slot_for(place: Place, name: str, reach: Reach) -> Slot | None:
    value, literal, words = place.seen.get(name, ABSENT), place.literal(name), place.words(name)
    is_generator = type(value).__name__ in _GENERATORS  # Copies would all draw the same numbers.
    is_whole = not (place.is_place(value) or is_generator or _is_immutable(value))
    signs = "=+" if is_whole else "="
    by_any_name = _is_written(place.own_words(), reach.by_program, "*") and not (
        is_generator or type(value) is object or name in place.facts.located
    )
    by_method = is_whole and not isinstance(value, _CONTAINERS) and _is_written(words, reach.by_methods, "+")
    is_written = name in place.rebound or _is_written(words, reach.by_program, signs)
    blocks = [block for block in reach.blocks.values() if _is_written(words, block.writes, signs)]
    if not (is_written or by_method or by_any_name):
        if literal is ABSENT or _is_written(words, reach.by_import):
            return None
    elif (blocks or type(value) not in PLAIN_TYPES) and not _is_read(place, name, reach):
        return None
    rebinds = (
        name in place.rebound or not is_whole or by_any_name or _is_written(words, reach.by_program, "=")
    )
    is_certain = literal is not ABSENT or name in place.rebound or _is_written(words, reach.by_program, "=")
    is_needed = is_certain and not _is_written(words, reach.by_call)
    rebinds = rebinds or (literal is not ABSENT and cannot_change(literal))
    return Slot(place, name, literal, rebinds, blocks, is_needed)


def _is_immutable(value: Any) -> bool:
    """Also a path, a date or a device, which are hashed by their content."""
    if isinstance(value, Enum | logging.Logger) or type(value) is object:
        return True
    with contextlib.suppress(Exception):
        return cannot_change(value) or hash(value) not in (object.__hash__(value), id(value))
    return False


def _is_read(place: Place, name: str, reach: Reach) -> bool:
    if type(place.source) is not CellType and reach.reads(
        {*place.words(name), "." + name}, public=name[0] != "_"
    ):
        return True
    return place.above is not None and _is_read(place.above, place.path[-1], reach)


def _redone_by_workers(block: Block, written: list[Slot], reach: Reach) -> list[Slot]:
    """What a worker gets by passing the guard itself. A flag must not arrive without what it stands for."""
    slots = [
        slot for slot in written if slot.is_in(block.writes, "=") or not slot.is_in(reach.unguarded, "=+")
    ]
    is_enough = block.is_set_up and not any(
        slot.is_in(reach.unguarded, "=") or slot.is_in(block.outsiders, [""]) for slot in slots
    )
    if is_enough:
        return slots
    stuck = [slot for slot in slots if slot.has_changed() and not can_pickle(slot.value)]
    return [slot for slot in slots if stuck and not any(slot is each for each in stuck)]


class ModuleState:
    def __init__(self, modules: OwnModules, catalogue: Catalogue) -> None:
        self._modules = modules
        self._catalogue = catalogue
        self._places: dict[str, tuple[object, list[Place]]] = {}  # With each module's version.
        self._imports: dict[str, list[str]] = {}
        self._reaches: dict[object, Reach] = {}
        self._needed: set[tuple[Place, str]] = set()
        self._reported: set[tuple[Place, str]] = set()
        self._read: object = None  # The modules and the script, as they were when last read.

    def changed(self, code: list[Any]) -> Iterator[tuple[Place, Variable]]:
        """The changed variables of every module that these functions, classes and modules lead to."""
        names = list(dict.fromkeys(name for item in code for name in self._modules_of(item)))
        if not names:
            return
        self._forget_if_stale()
        seen = set(names)
        for name in names:  # Which grows.
            names += (more := [other for other in self._imported_by(name) if other not in seen])
            seen.update(more)
        key = frozenset(word for item in code for word in _words_of(item)), frozenset(seen)
        places = [place for name in names for place in self._places_in(name)]
        slots = [slot for place in places for slot in self._slots_in(place, key)]
        if slots := [slot for slot in slots if slot.name not in slot.place.followed or slot.rebinds]:
            self._follow(slots, self._reach_of(key))
        for place in places:
            for variable in list(place.followed.values()) if place.followed and _is_there(place) else ():
                yield place, variable

    def variables(self) -> Iterator[Variable]:
        for _, places in self._places.values():
            for place in places:
                yield from place.followed.values()

    def fallback_for(self, place: Place, variable: Variable, error: Exception) -> Variable | None:
        """What can be sent of a variable that cannot be pickled."""
        name = variable.name.removeprefix(INSIDE)
        if (place, name) in self._needed - self._reported:
            self._reported.add((place, name))
            log.warning(
                "Workers keep their own %s.%s, since yours cannot be pickled: %s. Set it in an initializer.",
                *(".".join(place.path), name, error),
            )
        return place.follow_entries(variable)

    def _slots_in(self, place: Place, key: tuple[frozenset[str], frozenset[str]]) -> list[Slot]:
        if place.above is None or place.plans.get(None, True):  # Most classes have only methods.
            place.look()
        if key not in place.plans:
            place.plans[None] = names = place.names()  # Without any, the project need not be parsed.
            found = (_slot_for(place, name, self._reach_of(key)) for name in names)
            place.plans[key] = [slot for slot in found if slot]
        slots: list[Slot] = place.plans[key]
        return slots

    def _follow(self, slots: list[Slot], reach: Reach) -> None:
        changed = [slot for slot in slots if slot.name not in slot.place.followed and slot.has_changed()]
        redone = {
            (each.place, each.name)
            for block in {id(block): block for slot in changed for block in slot.blocks}.values()
            for each in _redone_by_workers(block, [slot for slot in slots if block in slot.blocks], reach)
        }
        for slot in (*changed, *(slot for slot in slots if slot.name in slot.place.followed)):
            if (slot.place, slot.name) not in redone:
                slot.place.follow(slot.name, rebound=slot.rebinds)
                if slot.is_needed:
                    self._needed.add((slot.place, slot.name))

    def _reach_of(self, key: tuple[frozenset[str], frozenset[str]]) -> Reach:
        if key not in self._reaches:
            call, modules = key
            parts = {name: uses_in(name, self._modules.text_of(name)) for name in self._modules.imported}
            parts[SCRIPT] = uses_in(SCRIPT, *(sources := _script_sources()))
            program = [word for name in parts.keys() - modules for word in parts[name].words if ":" in word]
            if not any(sources):  # What was typed at a prompt may have run or set anything.
                program += [word for name in modules for word in parts[name].words if word != f"{name}:"]
                program += ["*" + name.rpartition(".")[2] for name in modules]
            for frame, _ in traceback.walk_stack(sys._getframe()):  # A library may have called these.
                name = frame.f_code.co_name
                if (home := frame.f_globals.get("__name__")) in modules:
                    program += [f"{home}:{name.replace('<module>', '')}", "." + name]
            self._reaches[key] = Reach(merged(parts.values()), call, modules, program)
        return self._reaches[key]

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
        if name not in self._imports:
            held = list(vars(self._modules.imported[name].module).values())
            homes = {value.__name__ for value in held if type(value) is ModuleType}
            words = module_facts(self._modules.text_of(name)).imports
            self._imports[name] = sorted({*self._named(words), *filter(self._catalogue.is_own, homes)})
        return self._imports[name]

    def _places_in(self, name: str) -> list[Place]:
        module, _, version, _ = self._modules.imported[name]
        if self._places.get(name, [None])[0] != version:
            root = Place(module, (name,), module_facts(self._modules.text_of(name)), self._catalogue, None)
            self._places[name] = version, list(root.with_inner(set()))
        return self._places[name][1]

    def _forget_if_stale(self) -> None:
        cells = vars(sys.modules["__main__"]).get("_ih") or ()  # IPython's.
        if (state := (self._modules.listing, len(cells))) != self._read:
            self._read = state
            self._imports.clear()
            self._reaches.clear()
            for _, places in self._places.values():
                for place in places:
                    place.plans.clear()


def _script_sources() -> list[str]:
    script = vars(sys.modules["__main__"])
    command = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-c"] else ""
    return [*(script.get("_ih") or ()), command, "".join(linecache.getlines(script.get("__file__") or ""))]


def _is_there(place: Place) -> bool:
    """Whether a worker's import makes it. Otherwise it travels with the variable that holds it."""
    above, name = place.above, place.path[-1]
    if above is None:
        return True
    name = "cell_contents" if type(above.source) is CellType else name
    is_made_later = above.literal(name) is not ABSENT or name in above.rebound or name in above.followed
    return not is_made_later and not any(slot.name == name for slot in _planned(above)) and _is_there(above)


def _planned(place: Place) -> Iterator[Slot]:
    return (slot for key, slots in place.plans.items() if key is not None for slot in slots)


def _words_of(item: Any) -> list[str]:
    if type(item) is ModuleType:
        return []
    words = [f"{item.__module__}:{item.__qualname__.partition('.')[0]}", "." + item.__name__]
    if type(item) is FunctionType and not by_value.can_be_imported(item):
        words += [each for name in names_in(item.__code__).all for each in (name, "." + name)]
    return words
