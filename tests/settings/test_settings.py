import dataclasses
import math
import os
from pathlib import Path

import pytest
from driving import PROJECT

from reef_azbatch import ResourceManager, Settings, SettingsError

ACCOUNT = {
    "endpoint": "acme.westus.batch.azure.com",
    "account": "acme",
    "access_key": "c2VjcmV0",
    "storage_connection_string": "AccountName=acme;AccountKey=c2VjcmV0",
}
SUBNET = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/n"
CLEAN = 'lease = "10m"\nvm_size = "Standard_D8s_v5"\nspot = true\nrequirements = ["numpy"]\n'


def test_arguments_win_over_the_environment_which_wins_over_the_file(monkeypatch):
    Path("reef-azbatch.toml").write_text("max_nodes = 1\nnode_cores = 1\nnode_gpus = 1")
    monkeypatch.setenv("REEF_AZBATCH_NODE_CORES", "2")
    monkeypatch.setenv("REEF_AZBATCH_NODE_GPUS", "2")

    settings = Settings.load(node_gpus=3)

    assert (settings.max_nodes, settings.node_cores, settings.node_gpus) == (1, 2, 3)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "\ufeff\r\n\r\n" + CLEAN.replace("\n", "  \r\n\r\n").rstrip(),
        CLEAN.replace("lease", "Lease").replace("vm_size", "VM-SIZE").replace("10m", "10 MIN"),
    ],
    ids=["CRLF", "byte-order mark", "both, with blank lines", "letter case"],
)
def test_a_file_as_people_save_it_reads_the_same(content):
    Path("clean.toml").write_text(CLEAN)
    Path("saved.toml").write_bytes(content.encode())

    assert Settings.load("saved.toml") == Settings.load("clean.toml") != Settings()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"leese = 5", "Did you mean lease"),
        (b"[pool]\nvm_size = 'x'", r"\[pool\] section"),
        (b"vm_size = Standard_D2s_v3", "line 1.*in quotes"),
        (b'results_dir = "C:\\temp\\results"', "single quotes"),
        (b"lease = 5\nLEASE = 6", "twice"),
        (b"lease = -5", "lease in reef-azbatch.toml must be a time"),
        (b"cache_size = 10", "4GiB"),
        (b"max_nodes = 2.5", "whole number"),
        (b"shim_timeout = 20", "twice heartbeat_interval"),
        (b"pool_id = 'mine'", "Half an account"),
        (b"docker_password = 'x'", "docker_image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_the_cause(content, words):
    Path("reef-azbatch.toml").write_bytes(content)

    with pytest.raises(SettingsError, match=words):
        Settings.load()


@pytest.mark.parametrize("missing", ACCOUNT)
def test_half_an_account_is_never_a_quiet_fall_back(missing):
    with pytest.raises(SettingsError, match=f"Half an account.*but no {missing}"):
        Settings(**ACCOUNT | {missing: None}, pool_id="pool")


@pytest.mark.parametrize(
    ("pool", "words"),
    [
        ({}, "No pool is chosen"),
        ({"vm_size": "Standard_D4s_v5"}, "vm_size and max_nodes"),
        ({"pool_id": "pool", "spot": True}, "never changed"),
        ({"vm_size": "Standard_D4s_v5", "max_nodes": 2, "subnet_id": SUBNET}, "entra = true"),
    ],
)
def test_no_default_spends_money(pool, words):
    with pytest.raises(SettingsError, match=words):
        ResourceManager(Settings(**ACCOUNT, **pool))


def test_keys_never_travel_over_plain_http_to_another_machine():
    with pytest.raises(SettingsError, match="https"):
        Settings(**ACCOUNT | {"endpoint": "http://acme.westus.batch.azure.com"}, pool_id="pool")


def test_settings_pass_through_the_environment_unchanged(monkeypatch):
    settings = Settings(
        **ACCOUNT,
        vm_size="Standard_D4s_v5",
        max_nodes=2,
        spot=False,
        lease=None,
        requirements=["numpy>=2,<3", 'odd; python_version > "3"'],
        start_task="apt-get update\r\napt-get install -y git",
    )
    monkeypatch.setattr(os, "environ", settings.to_environment())

    assert Settings.load() == settings
    assert (settings.lease, settings.endpoint) == (math.inf, "https://acme.westus.batch.azure.com")
    assert "c2VjcmV0" not in repr(settings)


def test_every_setting_is_in_the_manual():
    manual = (PROJECT / "docs/settings.md").read_text()

    assert [field.name for field in dataclasses.fields(Settings) if f"`{field.name}`" not in manual] == []
