"""Spares the walk for a function that reaches nothing mutable, where it would be half of a call's cost."""

import operator
from types import FunctionType, ModuleType
from typing import Any

from reef_azbatch.protocol.calls import Modules
from reef_azbatch.protocol.values import PLAIN_TYPES
from reef_azbatch.work.snapshots.code_names import contents_of, names_in
from reef_azbatch.work.snapshots.variables import ABSENT, is_plain_builtin

# Each function, the names of its globals, and all that was bound in it.
Bindings = list[tuple[FunctionType, tuple[str, ...], list[Any]]]


def bindings_of(root: Any, own: Modules) -> Bindings | None:
    """None if anything that it reaches could change without one of these being rebound."""
    found: Bindings = []
    values, seen = [root], set()
    for value in values:  # Which grows.
        kind = type(value)
        if kind is tuple:
            values += value
        elif kind is FunctionType and value not in seen:
            seen.add(value)
            names = names_in(value.__code__)
            imported = {name.partition(".")[0] for name in names.imports}
            relative = imported and value.__globals__.get("__package__")
            if names.dynamic or relative or value.__kwdefaults__ or not own.names.isdisjoint(imported):
                return None
            found.append((value, names.globals, bound := _bound(value, names.globals)))
            values += bound[1:]
        elif kind is ModuleType:
            if value.__name__ in own.versions:
                return None
        elif not (kind in PLAIN_TYPES or kind is FunctionType or value is ABSENT or is_plain_builtin(value)):
            return None
    return found


def still_hold(bindings: Bindings) -> bool:
    for function, names, then in bindings:
        now = _bound(function, names)
        if len(now) != len(then) or not all(map(operator.is_, now, then)):
            return False
    return True


def _bound(function: FunctionType, names: tuple[str, ...]) -> list[Any]:
    bound = [function.__code__, function.__defaults__, function.__kwdefaults__, *function.__dict__.values()]
    for name in names:
        bound.append(function.__globals__.get(name, ABSENT))
    if function.__closure__:
        bound += map(contents_of, function.__closure__)
    return bound
