"""Sets a variable of one of the user's modules as the driver has it."""

import contextlib
import importlib
import sys
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from reef_azbatch.protocol.by_value import CACHED_FUNCTION

# Before a name: the object was changed in place; or only some of its entries could be pickled.
INSIDE, ENTRIES = "<inside>", "<entries>"


def attributes_of(place: Any) -> dict[str, Any]:
    """A copy of them. None of the user's code runs."""
    kind, found = type(place), {}
    if kind is CellType:
        with contextlib.suppress(ValueError):
            found["cell_contents"] = place.cell_contents
    elif kind is not MethodType:
        with contextlib.suppress(AttributeError):
            found = dict(
                vars(place) if issubclass(kind, type) else object.__getattribute__(place, "__dict__")
            )
        for base in kind.__mro__ if hasattr(kind, "__slots__") and not issubclass(kind, type) else ():
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        found[name] = slot.__get__(place)
    return found


def parts_of(place: Any) -> dict[str, Any]:
    """What it holds, by the names that `locate` takes."""
    if type(place) is MethodType:
        return {"__self__": place.__self__}
    parts = attributes_of(place)
    if type(place) is FunctionType:
        parts |= zip(
            (f"^{name}" for name in place.__code__.co_freevars), place.__closure__ or (), strict=True
        )
    return parts


def locate(module: str, *path: str) -> Any:
    place = importlib.import_module(module)
    for name in path:
        # What the driver made later is not here, and its variables are set in nothing that matters.
        place = ModuleType(name) if (found := parts_of(place).get(name)) is None else found
    return place


def assign(place: Any, name: str, value: Any) -> None:
    """Past the user's own `__setattr__`, whose work the driver has done."""
    (type.__setattr__ if isinstance(place, type) else object.__setattr__)(place, name, value)


def change(place: Any, name: str, value: Any) -> None:
    """An object that was changed in place is changed in place here, since other modules may hold it too."""
    home = place if type(place) is ModuleType else sys.modules.get(getattr(place, "__module__", ""))
    for held in list(vars(home).values()) if home else ():
        if type(held) is CACHED_FUNCTION and held.__module__ == getattr(home, "__name__", None):
            held.cache_clear()  # Its results may depend on the old value.
    if name.startswith(ENTRIES):
        entries_of(getattr(place, name.removeprefix(ENTRIES))).update(value)
        return
    if name.startswith(INSIDE):
        old = getattr(place, name := name.removeprefix(INSIDE), None)
        if type(old) is type(value) and _copy_into(old, value):
            return
    assign(place, name, value)


def entries_of(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _copy_into(old: Any, new: Any) -> bool:
    if old is new:  # It is pickled by name, as a logger is.
        return True
    if isinstance(old, list):
        list.__init__(old, new)
    elif type(old) is set or isinstance(old, dict):
        old.clear()
        old.update(new)
    elif type(old).__name__ == "ndarray" and (old.shape, old.dtype) == (new.shape, new.dtype):
        old[...] = new
    elif not hasattr(old, "__dict__") or any(_has_other_state(base) for base in type(old).__mro__[:-1]):
        return False
    if hasattr(old, "__dict__") and vars(old) is not old:
        vars(old).clear()
        vars(old).update(vars(new))
    return True


def _has_other_state(cls: type) -> bool:
    """Whether its instances keep state outside their dictionaries."""
    return bool(vars(cls).get("__slots__") or ("__new__" in vars(cls) and cls.__name__ != "SimpleNamespace"))
