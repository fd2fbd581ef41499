"""Finds which of the user's own modules a pickled function and its inputs need. Nothing is imported."""

import contextlib
import dis
import importlib.util
import pkgutil
import site
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, ModuleType

from reef_azbatch.compute.snapshots.code_names import with_inner
from reef_azbatch.compute.snapshots.own_modules import NEVER_SENT, find_source
from reef_azbatch.driver.folder_contents import Walker

# Code with one of these names imports what cannot be read from it.
_IMPORTERS = {"import_module", "__import__", "iter_modules", "walk_packages", "run_module", "resolve_name"}
# So does loading a pickle.
_LOADERS, _PICKLERS = {"load", "loads", "Unpickler"}, {"pickle", "cloudpickle", "dill", "joblib", "torch"}


class NeededModules:
    def __init__(self) -> None:
        self._pending: set[str] = set()
        self._seen: set[str] = set()
        self._read: set[CodeType] = set()
        self._files: dict[str, Path] = {}
        self._packages: set[str] = set()
        self._imports_by_name = False

    def note(self, value: object) -> None:
        """Call with each object that is pickled."""
        if isinstance(value, CodeType):  # Of a function that travels by value.
            if value not in self._read:
                self._read.add(value)
                self._read_code(value, getattr(sys.modules.get("__main__"), "__package__", None))
        elif isinstance(value, ModuleType):
            self._pending.add(value.__name__)
        elif isinstance(name := getattr(value, "__module__", None), str):
            self._pending.add(name)

    def files(self) -> dict[str, Path]:
        """Source files, by their paths under a folder of `sys.path`."""
        imported = {name for name in list(sys.modules) if name.isidentifier()}
        # An installed package that imports one of these would get the unpatched copy without a word.
        for name in imported | _beside_the_script():
            if (name in imported and name in sys.stdlib_module_names) or _is_also_installed(name):
                self._add_whole(name)
        self._follow()
        if self._imports_by_name:
            self._pending |= imported
            self._follow()
            whole: set[str] = set()
            while names := self._packages - whole:
                whole |= names
                for name in names:
                    self._add_whole(name)
                self._follow()
        return dict(sorted(self._files.items()))

    def _follow(self) -> None:
        while self._pending:
            parts = self._pending.pop().split(".")
            if parts[0] not in NEVER_SENT:
                for count in range(1, len(parts) + 1):
                    self._add(".".join(parts[:count]))

    def _add(self, name: str) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        if not (found := find_source(name)):
            return
        source, origin, is_package = found
        if is_package:
            self._packages.add(name.partition(".")[0])
        if origin is None:
            return
        self._files[name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = Path(origin)
        # A module that does not compile says so when it is imported, if it ever is.
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(source, origin, "exec", dont_inherit=True)
            self._read_code(code, name if is_package else name.rpartition(".")[0])
            if is_package:  # Its `__all__`, or a lazy loader's table, may name submodules.
                self._pending |= {f"{name}.{text}" for text in _texts(code)}

    def _add_whole(self, name: str) -> None:
        if name in NEVER_SENT or not find_source(name):
            return
        self._pending.add(name)
        spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
        for folder in (spec and spec.submodule_search_locations) or ():
            for found in Walker().module(Path(folder)):
                if found.name.endswith(".py"):
                    inside = found.name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
                    self._pending.add(name if inside == "__init__" else f"{name}.{inside}")

    def _read_code(self, outermost: CodeType, package: str | None) -> None:
        for code in with_inner(outermost):
            names = {*code.co_names, *code.co_varnames, *code.co_freevars}
            self._pending.update(_imports(code, package))
            if names & _IMPORTERS or (names & _LOADERS and names & _PICKLERS):
                self._imports_by_name = True
                self._pending.update(_texts(outermost))


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """Each name that an import statement mentions, which may turn out to be no module's."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (name, *(f"{name}.{member}" for member in members.argval or ()))


def _texts(outermost: CodeType) -> Iterator[str]:
    """Constants that could be the name of a module, or the start of one."""
    for code in with_inner(outermost):
        for constant in code.co_consts:
            for text in constant if isinstance(constant, tuple | frozenset) else [constant]:
                if isinstance(text, str) and text.replace(".", "").isidentifier():
                    yield text.strip(".")


def _beside_the_script() -> set[str]:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    home = Path(script).resolve().parent if script else Path.cwd()
    return {found.name for found in pkgutil.iter_modules([str(home)])}


def _is_also_installed(name: str) -> bool:
    spec = PathFinder.find_spec(name, [*site.getsitepackages(), site.getusersitepackages()])
    return spec is not None and spec.origin is not None
