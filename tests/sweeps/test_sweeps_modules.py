"""Which of the user's modules a detached sweep takes along."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from reef_azbatch import Settings
from reef_azbatch.compute.sweeps import launch

PROJECT = {
    "unused.py": "",
    "only_script.py": "",
    "shapes.py": "class Box: pass",
    "a.py": "def f(x):\n    class C:\n        def g(self):\n            from pkg.sub import leaf",
    "broken.py": "def (",
    "pkg/__init__.py": "__all__ = ['listed']",
    "pkg/listed.py": "",
    "pkg/other.py": "",
    "pkg/sub/leaf.py": "from ..near import thing",
    "pkg/near.py": "thing = 1",
    "plugins/__init__.py": "",
    "plugins/one.py": "import shapes",
}
PKG = "pkg/__init__.py pkg/listed.py pkg/near.py pkg/sub/leaf.py"
SCRIPT = """
import importlib, pathlib, a, only_script, shapes
from reef_azbatch.compute.sweeps.functions import pack
def lazy(x):
    import broken
files = pack({}, pathlib.Path("."))[1]
print(*(name.removeprefix("neighbours/") for name in files if name.startswith("neighbours/")))
"""


def sent(arguments, more=None):
    for name, text in (PROJECT | (more or {}) | {"main.py": SCRIPT.format(arguments)}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return set(subprocess.check_output([sys.executable, "main.py"], text=True).split())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.f, [1]", f"a.py {PKG}"),
        ("lambda x: lazy(x), [1, {'in': [shapes.Box()]}]", "broken.py shapes.py"),
        (
            "lambda x: importlib.import_module(f'plugins.{x}'), ['one']",
            f"plugins/__init__.py plugins/one.py shapes.py only_script.py a.py {PKG} pkg/other.py",
        ),
    ],
    ids=["statements", "inputs", "by name"],
)
def test_what_the_function_and_its_inputs_lead_to_is_sent(arguments, expected):
    assert sent(arguments) == set(expected.split())


def test_a_patched_copy_of_an_installed_package_goes_though_only_other_packages_import_it():
    patched = {"iniconfig/__init__.py": "", "iniconfig/inner.py": "import unused"}

    assert sent("str, [1]", patched) == {*patched, "unused.py"}


def test_a_package_that_is_named_in_modules_is_not_hidden_by_a_part_of_it():
    Path("pkg").mkdir()
    for name in ("pkg/a.py", "pkg/b.py", "c.py"):
        Path(name).touch()
    extras = {f"neighbours/{name}": Path(name) for name in ("pkg/a.py", "c.py")}

    launch.pack_inputs(packed := io.BytesIO(), Settings(modules=["pkg"]), (), None, extras)

    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as tar:
        assert tar.getnames() == ["modules/pkg/a.py", "modules/pkg/b.py", "neighbours/c.py"]
