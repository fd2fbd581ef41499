"""How warnings and their filters travel. Categories go by name, since the other side may lack the package."""

import builtins
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

Name = tuple[str, str]  # A class's module, and its own name.
Filter = tuple[Any, ...]  # As in `warnings.filters`: action, message, category, module and line.


class Warned(NamedTuple):
    text: str
    categories: list[Name]  # Its own, and then those that it derives from.
    attributes: dict[str, Any]
    filename: str
    line: int
    module: str


class ByName(type):
    """Stands for a category in a filter, and matches it and its subclasses without importing it."""

    def __subclasscheck__(cls, other: type) -> bool:
        return name_of(cls) in map(name_of, other.__mro__)


def name_of(category: type) -> Name:
    return category.__module__, category.__name__


def with_names(filters: Iterable[Filter]) -> list[Filter]:
    """Filters that any process can load. One with a tuple of categories becomes one for each."""
    return [
        (action, message, name_of(category), module, line)
        for action, message, categories, module, line in filters
        for category in _classes_in(categories)
    ]


def with_classes(filters: Iterable[Filter]) -> list[Filter]:
    return [
        (action, message, _category(name), module, line) for action, message, name, module, line in filters
    ]


def _classes_in(categories: Any) -> list[type]:
    if isinstance(categories, type):
        return [categories]
    members = categories if isinstance(categories, tuple) else getattr(categories, "__args__", ())
    return [found for member in members for found in _classes_in(member)]


@functools.cache
def _category(name: Name) -> Any:
    module, own = name
    if module == "builtins" and hasattr(builtins, own):
        return getattr(builtins, own)
    return ByName(own, (Warning,), {"__module__": module})
