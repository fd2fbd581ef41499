"""Sets a variable of one of the user's modules as the driver has it."""

from types import ModuleType
from typing import Any

from reef_azbatch.protocol.by_value import CACHED_FUNCTION

# Before a name: the object was changed in place; or only some of its entries could be pickled.
INSIDE, ENTRIES = "<inside>", "<entries>"


def change(place: Any, name: str, value: Any) -> None:
    """An object that was changed in place is changed in place here, since other modules may hold it too."""
    for held in list(vars(place).values()) if type(place) is ModuleType else ():
        if type(held) is CACHED_FUNCTION and held.__module__ == place.__name__:
            held.cache_clear()  # Its results may depend on the old value.
    if name.startswith(ENTRIES):
        entries_of(getattr(place, name.removeprefix(ENTRIES))).update(value)
        return
    if name.startswith(INSIDE):
        old = getattr(place, name := name.removeprefix(INSIDE), None)
        if type(old) is type(value) and _copy_into(old, value):
            return
    setattr(place, name, value)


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
