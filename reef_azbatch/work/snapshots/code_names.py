"""Which names a function's code can look up, read from its bytecode."""

import dis
import re
import sys
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import finalize

from reef_azbatch.protocol.by_value import with_inner
from reef_azbatch.work.snapshots.variables import ABSENT

_GLOBAL_OPERATIONS = {
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
}
_DYNAMIC = {"globals", "eval", "exec"}


class Names(NamedTuple):
    globals: tuple[str, ...]
    all: tuple[str, ...]  # With those of attributes.
    imports: tuple[str, ...]  # What its own import statements name, without any leading dots.
    dynamic: bool  # It can make up the name of a global as it runs.


# By `id`, since hashing code is slow.
_known: dict[int, Names] = {}


def names_in(code: CodeType) -> Names:
    """The names in this code and in the functions inside it."""
    if (names := _known.get(id(code))) is None:
        names = _known[id(code)] = _read(code)
        finalize(code, _known.pop, id(code)).atexit = False
    return names


def named_modules(function: FunctionType) -> list[ModuleType]:
    """The imported modules that it can reach by name, such as `xml.dom` through a global `xml`."""
    names, namespace = names_in(function.__code__), function.__globals__
    held: list[Any] = [namespace.get(name) for name in names.globals]
    held += map(contents_of, function.__closure__ or ())
    found: list[Any] = [value for value in held if issubclass(type(value), ModuleType)]
    for module in found:  # Which grows.
        if "__path__" in (contents := vars(module)):
            inside = (contents.get(name) for name in names.all)
            found += [value for value in inside if issubclass(type(value), ModuleType) and value not in found]
    return [module for module in found if module.__name__ in sys.modules]


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _read(code: CodeType) -> Names:
    codes = list(with_inner(code))
    steps = [step for each in codes for step in dis.get_instructions(each)]
    found = [step.argval for step in steps if step.opname in _GLOBAL_OPERATIONS]
    every = [name for each in codes for name in each.co_names]
    text = " ".join(constant for each in codes for constant in each.co_consts if type(constant) is str)
    dynamic = not _DYNAMIC.isdisjoint(found)
    if "query" in every or "eval" in every:  # As in pandas: table.query("size > @limit").
        found += re.findall(r"(?<!\w)@(\w+)", text)
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    return Names(tuple(dict.fromkeys(found)), tuple(dict.fromkeys(every)), tuple(imports), dynamic)
