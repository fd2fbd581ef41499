import contextlib

import pytest
from bare_nodes import BareNodes, rezip
from driving import Driver

from reef_azbatch.environment.this_package import ThisPackage


@pytest.fixture(scope="session")
def wheelhouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheelhouse")
    for name in ThisPackage().dependencies:
        rezip(name, folder)
    return folder


@pytest.fixture
def nodes(batch_emulator, tmp_path_factory, wheelhouse, monkeypatch):
    made = BareNodes(
        batch_emulator, tmp_path_factory.mktemp("node"), wheelhouse, wheelhouse.parent / "uv-cache"
    )
    for name in (
        "UV_NO_CONFIG",
        "UV_CACHE_DIR",
        "PIP_NO_INDEX",
        "PIP_FIND_LINKS",
    ):  # The driver looks there too.
        monkeypatch.setenv(name, made.variables[name])
    return made


@pytest.fixture
def start(batch_emulator, nodes):
    """Opens drivers on a pool of one bare node. `overrides` are injector modules."""
    with contextlib.ExitStack() as stack:

        def open_driver(overrides=(), **changes):
            settings = batch_emulator.settings.replace(**{"pool_id": "bare", "project": "off"} | changes)
            return stack.enter_context(Driver(settings, modules=overrides))

        yield open_driver
