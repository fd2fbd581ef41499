"""import-linter checks the order of the top folders. This checks every folder, also against its parent."""

import ast
import graphlib

from driving import PROJECT


def folder_of(module):
    path = PROJECT.joinpath(*module.split("."))
    while not path.is_dir():
        path = path.parent
    return path.relative_to(PROJECT).as_posix()


def test_no_two_folders_import_each_other_even_for_types():
    imports = {}
    for path in (PROJECT / "reef_azbatch").glob("*/**/*.py"):
        folder = path.parent.relative_to(PROJECT).as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("reef_azbatch"):
                found = {folder_of(f"{node.module}.{alias.name}") for alias in node.names}
                imports.setdefault(folder, set()).update(found - {folder})

    assert "reef_azbatch/driver/link" in graphlib.TopologicalSorter(imports).static_order()
