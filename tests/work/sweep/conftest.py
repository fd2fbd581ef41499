import pytest
from driving import variables


@pytest.fixture
def account(batch_emulator):
    return variables(batch_emulator.settings)
