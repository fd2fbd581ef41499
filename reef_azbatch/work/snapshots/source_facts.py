"""What the top level of a module's source shows about its globals."""

import ast
import contextlib
import functools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

_DICTS = ("dict", "defaultdict", "OrderedDict", "Counter")
_EMPTY = {"list": [], "set": set[Any](), **{kind: dict[Any, Any]() for kind in _DICTS}}


class ModuleFacts(NamedTuple):
    literals: dict[str, Any]  # Names that are set once, to a value that the source shows. `Class.name` too.
    located: frozenset[str]  # Names whose values come from `__file__`.
    imports: frozenset[str]  # All the words in its import statements.


@functools.lru_cache(maxsize=4096)
def module_facts(source: bytes) -> ModuleFacts:
    body, located = parse(source).body, {"__file__"}
    for statement in body if b"__file__" in source else ():
        if not located.isdisjoint(getattr(node, "id", "") for node in ast.walk(statement)):
            located.update(names_set(statement))
    lines = re.findall(r"^\s*((?:from|import)\s.*)", source.decode(errors="replace"), re.MULTILINE)
    imports = frozenset(re.findall(r"\w+", " ".join(lines)))
    return ModuleFacts(dict(_literals(body, "")), frozenset(located), imports)


def parse(source: str | bytes) -> ast.Module:
    # It may have been edited since it ran.
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(record=True):
        return ast.parse(source)
    return ast.Module([], [])


def names_set(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Dict):
        for child in ast.iter_child_nodes(node):
            yield from names_set(child)


def _literals(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, Any]]:
    settings = Counter(name for statement in body for name in names_set(statement))
    for statement in body:
        match statement:
            case ast.ClassDef():
                yield from _literals(statement.body, f"{prefix}{statement.name}.")
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                pairs = [ast.Assign([name], value) for name, value in zip(names, values, strict=False)]
                found = _literals([*pairs], "") if len(names) == len(values) else ()
                yield from ((prefix + name, value) for name, value in found if settings[name] == 1)
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if settings[name] == 1:
                with contextlib.suppress(ValueError, TypeError):
                    yield prefix + name, _evaluate(value)


def _evaluate(node: ast.expr) -> Any:
    if type(node) is not ast.Call:
        return ast.literal_eval(node)
    kind = ast.unparse(node.func).removeprefix("collections.")
    if kind not in _EMPTY or len(node.args) > (kind == "defaultdict"):
        raise ValueError(kind)
    return {each.arg: _evaluate(each.value) for each in node.keywords} or _EMPTY[kind]
