"""What the source of a script or a module says about who sets which names."""

import ast
import contextlib
import functools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from reef_azbatch.protocol.values import PLAIN_TYPES

_CHANGES = re.compile(
    r"(append|extend|insert|add|update|set|pop|remove|discard|clear|sort|merge)(default|_\w+)?"
)


class ModuleFacts(NamedTuple):
    literals: dict[str, Any]  # Names that are set once, to a number, a text or None. `Class.name` too.
    self_set: frozenset[str]  # Names that its own functions may rebind.
    imports: frozenset[str]  # All the words in its import statements.


class Write(NamedTuple):
    path: tuple[str, ...]  # From a top-level module down.
    rebinds: bool  # The last name, and does not only change what that holds.


@functools.lru_cache(maxsize=4096)
def module_facts(source: bytes) -> ModuleFacts:
    text = source.decode(errors="replace")
    self_set = " ".join(
        re.findall(r"\bglobal\s+(.*)", text) + re.findall(r"\bcls\.(\w+)\s*[-+]?=(?!=)", text)
    )
    imports = " ".join(re.findall(r"^\s*((?:from|import)\s.*)", text, re.MULTILINE))
    literals = dict(_literals(_parse(source).body, ""))
    return ModuleFacts(
        literals, frozenset(re.findall(r"\w+", self_set)), frozenset(re.findall(r"\w+", imports))
    )


def writes_in(sources: list[str], package: str | None) -> Iterator[Write]:
    """The assignments to and into imported things, such as `config.OPTIONS["depth"] = 3`."""
    scripts = list(map(_script_facts, sources))
    imports = [each for found, _ in scripts for each in found]
    for _, writes in scripts:
        for (root, *rest), rebinds in writes:
            for alias, level, path in imports:
                if alias in (root, "*"):
                    above = (package or "").rsplit(".", level - 1)[0].split(".") if level else []
                    yield Write((*above, *path, *([root] if alias == "*" else []), *rest), rebinds)


@functools.lru_cache(maxsize=4096)
def _script_facts(source: str) -> tuple[set[tuple[str, int, tuple[str, ...]]], set[Write]]:
    imports: set[tuple[str, int, tuple[str, ...]]] = set()
    writes: set[Write] = set()
    for node in ast.walk(_parse(source)):
        match node:
            case ast.Import(names=names):
                for name in names:
                    path = tuple(name.name.split("."))
                    imports.add((name.asname, 0, path) if name.asname else (path[0], 0, path[:1]))
            case ast.ImportFrom(module=module, names=names, level=level):
                for name in names:
                    path = tuple(filter(None, [*(module or "").split("."), name.name.strip("*")]))
                    imports.add((name.asname or name.name, level, path))
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                writes.update(_write(node, rebinds=True))
            case ast.AugAssign(target=ast.Name() as target):
                writes.update(_write(target, rebinds=False))
            case ast.Call(func=ast.Attribute(value=changed, attr=method)) if _CHANGES.fullmatch(method):
                writes.update(_write(changed, rebinds=False))
            case ast.Call(func=ast.Name(id="setattr"), args=[changed, *_]):
                writes.update(_write(changed, rebinds=False))
    return imports, writes


def _write(node: ast.expr, *, rebinds: bool) -> Iterator[Write]:
    path: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        path, rebinds = ([node.attr, *path], rebinds) if isinstance(node, ast.Attribute) else ([], False)
        node = node.value
    if isinstance(node, ast.Name):
        yield Write((node.id, *path), rebinds)


def _parse(source: str | bytes) -> ast.Module:
    # It may have been edited since it ran.
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(record=True):
        return ast.parse(source)
    return ast.Module([], [])


def _literals(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, Any]]:
    settings = Counter(name for statement in body for name in _names_set(statement))
    for statement in body:
        match statement:
            case ast.ClassDef():
                yield from _literals(statement.body, f"{prefix}{statement.name}.")
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if settings[name] == 1 and isinstance(value, ast.Constant | ast.UnaryOp):
                with contextlib.suppress(ValueError):
                    if type(literal := ast.literal_eval(value)) in PLAIN_TYPES:
                        yield prefix + name, literal


def _names_set(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Dict):
        for child in ast.iter_child_nodes(node):
            yield from _names_set(child)
