"""Entra sign-in, with stub credentials only: the default chain would call the cloud metadata address."""

import contextlib
import time

import pytest
from azure.core.credentials import AccessToken
from driving import PATIENCE, calls, until

from reef_azbatch import AllocationFailed, LaunchError, Lost, ServiceError
from reef_azbatch.cloud.signing import Signer
from reef_azbatch.testing import BatchEmulator

SUBNET = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/n/subnets/default"


@pytest.fixture
def batch_emulator(tmp_path):
    with contextlib.closing(BatchEmulator(tmp_path / "results", tls=True)) as emulator:
        emulator.settings = emulator.settings.replace(
            credential=Credential(emulator, 3600),
            storage_url=emulator.account.storage_url,
            access_key=None,
            storage_connection_string=None,
        )
        yield emulator


class Credential:
    def __init__(self, emulator, lifetime):
        self.emulator, self.lifetime = emulator, lifetime
        self.failures = self.issued = 0

    def get_token(self, *scopes, **options):
        if self.failures:
            self.failures -= 1
            raise ConnectionError("the sign-in service is away")
        self.issued += 1
        return AccessToken(self.emulator.issue_token(self.lifetime), int(time.time() + self.lifetime))


class AsyncCredential(Credential):
    async def get_token(self, *scopes, **options):
        return super().get_token(*scopes, **options)


def round_trip(driver, container, path, text):
    path.write_text(text)
    exited = driver.run(container, ["cp", path.name, "copy"], files=[path], outputs=["copy"])
    return (exited.outputs / "copy").read_text()


def test_spot_nodes_reach_a_gateway_through_the_subnet_alone(start, batch_emulator):
    start(subnet_id=SUBNET, route="gateway", spot=True, max_nodes=2)

    assert not until(batch_emulator.pools)[0]["enableInterNodeCommunication"]


def test_a_run_needs_no_key_and_may_use_a_subnet(start, batch_emulator, tmp_path):
    credential = AsyncCredential(batch_emulator, 3600)
    driver = start(credential=credential, subnet_id=SUBNET)

    assert round_trip(driver, driver.container(), tmp_path / "input", "text") == "text"
    assert "skoid" in calls(batch_emulator, "put_blob")[-1]["query"]  # A user-delegation link.
    assert batch_emulator.pools()[0]["networkConfiguration"]["subnetId"] == SUBNET
    assert credential.issued == 2  # One for each service.


@pytest.mark.slow
def test_work_outlives_tokens_links_and_a_failed_refresh_also_on_a_late_node(
    start, batch_emulator, tmp_path, monkeypatch
):
    monkeypatch.setattr(Signer, "key_lifetime", 5.0)
    credential = Credential(batch_emulator, 5)
    (tmp_path / "common").write_text("for all")
    driver = start(credential=credential, files=["common"])
    first = driver.container(cores=4)
    slow = first.launch(
        ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done', tmp_path / "go"], outputs=["common"]
    )
    credential.failures = 1
    # The fifth key after the first is asked for once the first, and every link made with it, has died.
    until(lambda: len(calls(batch_emulator, "get_user_delegation_key")) >= 6)

    late = driver.container(cores=4)
    (tmp_path / "go").touch()

    assert late.node != first.node
    assert round_trip(driver, late, tmp_path / "input", "late") == "late"
    assert (slow.wait(PATIENCE).outputs / "common").read_text() == "for all"
    assert (credential.failures, driver.of(Lost)) == (0, [])


def test_a_lasting_403_is_reported_as_a_missing_permission(start, batch_emulator, tmp_path):
    driver = start()
    container = driver.container()
    batch_emulator.deny_tokens()
    driver.request(1)

    assert "permission is missing" in str(driver.next(AllocationFailed).error)
    with pytest.raises(LaunchError, match="Storage Blob Data Contributor"):
        round_trip(driver, container, tmp_path / "input", "text")
    assert driver.run(container, ["true"]).ok
    batch_emulator.deny_tokens(False)


def test_a_sign_in_that_never_worked_is_refused_at_once(start, batch_emulator):
    batch_emulator.settings.credential.failures = 1

    with pytest.raises(ServiceError, match=r"sign-in service is away.*az login"):
        start()
    with pytest.raises(ServiceError, match="credential of its own"):
        start(credential=None, entra=True)
    assert batch_emulator.jobs() == []
