"""What the source of a script or a module says about who sets which names."""

import ast
import contextlib
import functools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

_IS_SCRIPT = "__name__ == '__main__'"
_DICTS = ("dict", "defaultdict", "OrderedDict", "Counter")
_EMPTY = {"list": [], "set": set[Any](), **{kind: dict[Any, Any]() for kind in _DICTS}}
_CHANGES = re.compile(
    r"(append|extend|insert|add|update|set|pop|remove|discard|clear|sort|merge)(default|_\w+)?"
)


class ModuleFacts(NamedTuple):
    literals: dict[str, Any]  # Names that are set once, to a value that the source shows. `Class.name` too.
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


@functools.lru_cache(maxsize=4096)
def uses_in(module: str, source: bytes) -> dict[str, set[str]]:
    """The words that each global, as `module:name`, leads to. `module:` stands for the top-level code.

    A plain word may be any module's. Before a word, `=` is a write, and `?` a write that follows a test.
    """
    tree = _parse(source)
    body = [each for each in tree.body if type(each) is not ast.If or ast.unparse(each.test) != _IS_SCRIPT]
    uses: dict[str, set[str]] = defaultdict(set)
    own = {name for each in body for name in (getattr(each, "name", ""), *_names_set(each))}
    own -= {each.asname or each.name for each in ast.walk(tree) if type(each) is ast.alias}
    for statement in body:
        nodes, name = list(ast.walk(statement)), getattr(statement, "name", "")
        rebound = {each for node in nodes if type(node) is ast.Global for each in node.names}
        loaded = {node.id for node in nodes if type(node) is ast.Name and type(node.ctx) is ast.Load}
        stored = {node.id for node in nodes if type(node) is ast.Name and type(node.ctx) is not ast.Load}
        local = (stored - rebound if name else set()) | {node.arg for node in nodes if type(node) is ast.arg}
        known = {each: f"{module}:{each}" for each in own & (loaded | stored) | rebound | {name}}
        words = {known.get(each, each) for each in loaded - local}
        for node in nodes:
            if type(node) is ast.Attribute:  # `table.update` is not some module's function `update`.
                roots = {each.path[0] for each in _write(node, rebinds=False)} - local - own
                words.add(node.attr if roots else "." + node.attr)
            elif type(node) is ast.alias and node.asname:
                uses[node.asname].add(node.name)
        tests = [node.test for node in nodes if type(node) is ast.If and type(node.body[0]) is not ast.Raise]
        tested = {getattr(node, "id", "") for test in tests for node in ast.walk(test)}
        for root, *rest in {(each,) for each in rebound & stored} | {each.path for each in _writes(nodes)}:
            for word in () if root in local else [known[root]] if root in known else [root, *rest]:
                words.update(["=" + word, "?" + word] if root in tested and name else ["=" + word])
        for each in {name} if name else {name, *stored}:
            uses[f"{module}:{each}"] |= words
            uses[each].add(f"{module}:{each}")
        for decorator in getattr(statement, "decorator_list", ()):  # It may keep what it is given.
            uses[f"{module}:"] |= {known[name], *re.findall(r"\w+", ast.unparse(decorator))}
    return uses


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
    for node in (nodes := list(ast.walk(_parse(source)))):
        match node:
            case ast.Import(names=names):
                for name in names:
                    path = tuple(name.name.split("."))
                    imports.add((name.asname, 0, path) if name.asname else (path[0], 0, path[:1]))
            case ast.ImportFrom(module=module, names=names, level=level):
                for name in names:
                    path = tuple(filter(None, [*(module or "").split("."), name.name.strip("*")]))
                    imports.add((name.asname or name.name, level, path))
    return imports, set(_writes(nodes))


def _writes(nodes: list[ast.AST]) -> Iterator[Write]:
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield from _write(node, rebinds=True)
            case ast.Call(func=ast.Attribute(value=changed, attr=method)) if _CHANGES.fullmatch(method):
                yield from _write(changed, rebinds=False)
            case (
                ast.AugAssign(target=ast.Name() as changed)
                | ast.Call(func=ast.Name(id="setattr"), args=[changed, *_])
            ):
                yield from _write(changed, rebinds=False)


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


def _names_set(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Dict):
        for child in ast.iter_child_nodes(node):
            yield from _names_set(child)
