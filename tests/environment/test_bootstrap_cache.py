"""The node's cache stays bounded, and holds only what is whole."""

import os
import time
from pathlib import Path

import pytest

from reef_azbatch.node.bootstrap import download
from reef_azbatch.node.bootstrap.cache import KEPT_SECONDS, KEPT_UNUSED, Cache
from reef_azbatch.node.bootstrap.plan import BootstrapFailed


def fill(folder, _lock):
    (folder / "whole").touch()


def test_old_and_surplus_entries_go_unless_they_are_in_use(tmp_path):
    cache = Cache(tmp_path, "job")
    for age in range(KEPT_UNUSED + 2):
        with cache.use("env", str(age), fill) as content:
            os.utime(content.parent, (0, time.time() - age))

    with cache.use("env", "busy", fill) as busy:
        os.utime(busy.parent, (0, time.time() - 2 * KEPT_SECONDS))
        assert cache.trim("env")

    assert sorted(os.listdir()) == [*(f"env-{age}" for age in range(KEPT_UNUSED)), "env-busy"]
    assert cache.trim("env")
    assert not busy.exists()


def test_one_tasks_bad_link_does_not_fail_the_next(tmp_path):
    def expired(folder, _lock):
        raise BootstrapFailed("403")

    with pytest.raises(BootstrapFailed), Cache(tmp_path, "job").use("env", "key", expired):
        pass
    with Cache(tmp_path, "job").use("env", "key", fill) as content:
        assert os.listdir(content) == ["whole"]


def test_a_damaged_download_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    Path("blob").write_text("damaged")

    with pytest.raises(BootstrapFailed, match="damaged"):
        download.download((tmp_path / "blob").as_uri(), "0" * 64, tmp_path / "tar")
