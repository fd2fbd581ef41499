"""What the pytest plugin adds."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest

from reef_azbatch.testing.emulator import BatchEmulator


@pytest.fixture
def batch_emulator(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[BatchEmulator]:
    """An emulated Batch account of the test's own, with `.settings` for it and faults on demand."""
    monkeypatch.setenv("REEF_AZBATCH_JOURNAL", "off")  # For drivers that load their own settings.
    with contextlib.closing(BatchEmulator(results_dir=tmp_path / "reef-results")) as emulator:
        yield emulator
