"""A driver on our emulator's storage, and one on Azurite where that runs."""

import contextlib
import os

import pytest
from driving import Driver

from reef_azbatch.testing import BatchEmulator

AZURITE = "REEF_TEST_AZURITE"


@pytest.fixture(scope="module", params=["emulator", "azurite"])
def driver(request, tmp_path_factory):
    if request.param == "azurite" and AZURITE not in os.environ:
        pytest.skip(f"Azurite needs Node and is not running. `.ci/run` starts it, and sets {AZURITE}.")
    with contextlib.closing(BatchEmulator(tmp_path_factory.mktemp("results"))) as emulator:
        settings = emulator.settings
        if request.param == "azurite":
            settings = settings.replace(storage_connection_string=os.environ[AZURITE])
        with Driver(settings) as driver:
            driver.emulator = emulator
            yield driver
