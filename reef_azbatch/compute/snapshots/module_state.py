"""Finds what the user's program has changed in its own modules, as with `config.RATE = 2`.

An evaluator imports those modules for itself, and most of what the import makes must stay the node's own:
a device, a path, an open connection. So a variable is sent only on a sign that the program has changed it.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from reef_azbatch.compute.snapshots.code_names import contents_of, named_modules, names_in
from reef_azbatch.compute.snapshots.holders import Imported
from reef_azbatch.compute.snapshots.own_modules import OwnModules
from reef_azbatch.compute.snapshots.pickles import Catalogue, Pickled
from reef_azbatch.compute.snapshots.variables import ABSENT, Variable, cannot_change, has_identity
from reef_azbatch.protocol import by_value


class ModuleVariable(Variable):
    """A global of one of the user's modules, or an attribute of a class there."""

    def __init__(self, place: Imported, name: str, changed: bool) -> None:
        super().__init__(place.step.value, name, functools.partial(vars(place.source).get, name, ABSENT))
        self.place = place
        self.changed = changed
        self.code: list[Any] = []  # The functions, classes and modules in it.
        self._looked_at: Any = self  # Its content at the last look.
        self._settled = False  # Another look at the same content would show nothing new.
        self._first: list[bytes] | None = None
        self._portable = True

    def must_be_sent(self, catalogue: Catalogue) -> bool:
        content = self.read()
        if content is not self._looked_at or not self._settled:
            self._looked_at, self._settled = content, True
            try:
                pickled = None if content is ABSENT else Pickled(content, catalogue)
            except Exception:
                self._portable, self.code = False, []
                self._first = self._first or []
                return False
            defined = [holder.source for holder in pickled.holders] if pickled else []
            self.code = [*defined, *pickled.imported] if pickled and type(content) is not ModuleType else []
            # A module's own lambdas would arrive with a copy of its globals, so they are best made there.
            self._portable = all(each.__module__ in by_value.SCRIPT_NAMES for each in defined)
            digests = pickled.digests if pickled else []
            self._first = digests if self._first is None else self._first
            self.changed = self.changed or digests != self._first
            self._settled = cannot_change(content) or (self.changed and self._portable)
        return self.changed and self._portable


class ModuleState:
    def __init__(self, modules: OwnModules, catalogue: Catalogue) -> None:
        self._modules = modules
        self._catalogue = catalogue
        self._places: dict[tuple[int, tuple[int, bytes]], Imported] = {}
        self._variables: dict[tuple[Imported, str], ModuleVariable] = {}
        self._literals = functools.cache(_literals)

    def changes(self, code: list[Any]) -> Iterator[ModuleVariable]:
        """Empties `code`, a list of functions, classes and modules, which may be added to meanwhile."""
        seen: dict[int, Any] = {}
        while code:
            if id(item := code.pop()) not in seen:
                seen[id(item)] = item
                for variable in self._read_by(item, code):
                    if id(variable) in seen:
                        continue
                    seen[id(variable)] = variable
                    if variable.must_be_sent(self._catalogue):
                        yield variable
                    code += variable.code

    def variables(self) -> Iterator[Variable]:
        return iter(self._variables.values())

    def _read_by(self, item: Any, code: list[Any]) -> Iterator[ModuleVariable]:
        if type(item) is FunctionType:
            yield from self._read_by_function(item, code)
        elif type(item) is by_value.CACHED_FUNCTION:
            code.append(item.__wrapped__)
        elif type(item) is ModuleType:  # It is passed around, so any of its data may be read.
            data = [name for name, value in vars(item).items() if not by_value.is_definition(value)]
            yield from self._among(item, item.__name__, data)
        elif isinstance(item, type) and by_value.can_be_imported(item):
            code += [base for base in item.__mro__[1:] if self._catalogue.is_own(base.__module__)]
            yield from self._among(item, item.__module__, list(vars(item)))

    def _read_by_function(self, function: FunctionType, code: list[Any]) -> Iterator[ModuleVariable]:
        names, namespace = names_in(function.__code__), function.__globals__
        home = self._modules.imported.get(namespace.get("__name__", ""))
        if home and vars(home.module) is namespace:
            yield from self._among(home.module, home.spec.name, names.globals)
        code += filter(
            by_value.is_definition, map(contents_of, function.__closure__ or ())
        )  # As a decorator's.
        modules = named_modules(function)
        for name in names.imports:
            for start in filter(None, (name, f"{namespace.get('__package__')}.{name}".rstrip("."))):
                modules += filter(None, map(sys.modules.get, [start, *(f"{start}.{n}" for n in names.all)]))
        for module in modules:
            yield from self._among(module, module.__name__, names.all)

    def _among(self, source: Any, module: str, names: Any) -> Iterator[ModuleVariable]:
        if (imported := self._modules.imported.get(module)) is None:
            return
        if (place := self._places.get(key := (id(source), imported.version))) is None:
            place = self._places[key] = Imported(source, self._catalogue)
        contents = vars(source)
        for name in names:
            if variable := self._variables.get((place, name)):
                yield variable
            elif name in contents and (
                name[0] != "_" or name[-1] != "_" or by_value.is_definition(contents[name])
            ):
                variable = ModuleVariable(place, name, self._seems_changed(source, name))
                yield self._variables.setdefault((place, name), variable)

    def _seems_changed(self, source: Any, name: str) -> bool:
        """Before the first look at it, which is too late to have seen what the import made."""
        value = vars(source)[name]
        if not has_identity(value, self._catalogue):
            return self._shows_change(source, name)
        if any(held is value for held in list(vars(sys.modules["__main__"]).values())):
            return True
        # `from config import SETTINGS` has given the same object to other modules.
        places = [source, *(imported.module for imported in self._modules.imported.values())]
        return any(
            self._shows_change(place, other)
            for place in places
            for other, held in list(vars(place).items())
            if held is value
        )

    def _shows_change(self, source: Any, name: str) -> bool:
        module, prefix = (
            (source.__module__, f"{source.__qualname__}.")
            if isinstance(source, type)
            else (source.__name__, "")
        )
        literals = self._literals(self._modules.text_of(module))
        if (literal := literals.get(prefix + name)) is None:
            script = vars(sys.modules["__main__"])
            roots = _assigned_into(script.get("__file__") or "").get(name, ())
            return any(
                isinstance(script.get(root), ModuleType | type) or root in module.split(".") for root in roots
            )
        with contextlib.suppress(Exception):  # It may hold arrays by now, which do not compare.
            written, value = literal(), vars(source)[name]
            return type(value) is not type(written) or bool(value != written)
        return True


def _literals(text: bytes) -> dict[str, Callable[[], Any]]:
    """For each name that the source sets once and to a literal, a function that gives that."""
    found: dict[str, Callable[[], Any]] = {}

    def read(body: list[ast.stmt], prefix: str) -> None:
        settings = Counter(name for statement in body for name in _names_set(statement))
        for statement in body:
            match statement:
                case ast.ClassDef():
                    read(statement.body, f"{prefix}{statement.name}.")
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ) if settings[name] == 1:
                    with contextlib.suppress(ValueError, TypeError):
                        ast.literal_eval(value)
                        found[prefix + name] = functools.partial(ast.literal_eval, value)

    with contextlib.suppress(SyntaxError, ValueError):  # It has been edited since it was imported.
        read(ast.parse(text).body, "")
    return found


def _names_set(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from _names_set(child)


@functools.lru_cache(maxsize=1)
def _assigned_into(script: str) -> dict[str, set[str]]:
    """`config.MODEL.depth = 3` gives MODEL and depth, each with the name config that leads to it."""
    roots: dict[str, set[str]] = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(script)))):
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                chain = []
                while isinstance(node, ast.Attribute | ast.Subscript):
                    chain += [node.attr] if isinstance(node, ast.Attribute) else []
                    node = node.value
                for name in chain:
                    roots.setdefault(name, set()).add(getattr(node, "id", ""))
    return roots
