import contextlib

import pytest
from bare_nodes import BareNodes, rezip
from driving import Driver

from reef_azbatch.environment.this_package import ThisPackage, pin


@pytest.fixture(scope="session")
def wheelhouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheelhouse")
    for name in filter(pin, [*ThisPackage().dependencies, "cloudpickle", "packaging"]):
        rezip(name, folder)
    return folder


@pytest.fixture
def nodes(batch_emulator, tmp_path_factory, wheelhouse):
    return BareNodes(
        batch_emulator, tmp_path_factory.mktemp("node"), wheelhouse, wheelhouse.parent / "uv-cache"
    )


@pytest.fixture
def start(batch_emulator, nodes):
    """Opens drivers on a pool of one bare node. `overrides` are injector modules."""
    with contextlib.ExitStack() as stack:

        def open_driver(overrides=(), **changes):
            settings = batch_emulator.settings.replace(**{"pool_id": "bare"} | changes)
            return stack.enter_context(Driver(settings, modules=overrides))

        yield open_driver
