"""Pickles an exception so that it comes back as it was raised.

Pickle would call the class with the exception's `args`, which few constructors take.
"""

import builtins
import contextlib
from types import FunctionType, MemberDescriptorType
from typing import Any

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())


def reduce_exception(error: BaseException) -> Any:
    """Gives NotImplemented for a class that says how it is to be pickled."""
    kind = type(error)
    if _has_own(kind, "__reduce__", "__reduce_ex__", "__setstate__"):
        return NotImplemented
    reduced: Any = error.__reduce__()
    if reduced[0] is not kind:
        return NotImplemented
    group: Any = error
    arguments = (group.message, list(group.exceptions)) if isinstance(error, _GROUP) else reduced[1]
    state = {**(reduced[2] if len(reduced) > 2 and reduced[2] else {}), **_slots(error), "args": error.args}
    return make_exception, (kind, arguments), state, None, None, fill_exception


def make_exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    """Runs only the compiled constructor, which sets such fields as `errno`."""
    base = next(
        base
        for base in kind.__mro__
        if issubclass(base, BaseException) and not _has_own(base, "__new__", "__init__")
    )
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def fill_exception(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        try:
            BaseException.__setattr__(error, name, value)  # The class may be frozen.
        except AttributeError:  # A property hides the name.
            vars(error)[name] = value


def _has_own(kind: type, *methods: str) -> bool:
    return any(isinstance(getattr(kind, name, None), FunctionType) for name in methods)


def _slots(error: BaseException) -> dict[str, Any]:
    found = {}
    for base in type(error).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(error)
    return found
