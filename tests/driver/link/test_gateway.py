import asyncio
import json
import shutil
import signal
import subprocess
import sys

import asyncssh
import pytest
from driving import PATIENCE, PROJECT, alive, child, gated, job_states, until, variables

from reef_azbatch import (
    AllocationFailed,
    Cause,
    Lost,
    Released,
    RequestTooLarge,
    Settings,
    SettingsError,
    Waiting,
    WaitReason,
)

pytestmark = pytest.mark.slow


def gateway_task(emulator):
    return next(task for task in emulator.tasks() if task["id"] == "gateway")


def test_the_gateway_is_the_default_only_where_nodes_cannot_dial():
    azure = Settings(
        endpoint="acme.westus.batch.azure.com",
        entra=True,
        storage_url="acme.blob.core.windows.net",
        pool_id="pool",
    )

    assert azure.with_preset().route == "gateway"
    assert (
        azure.replace(advertise_address="10.0.0.4").with_preset().route
        == Settings().with_preset().route
        == "direct"
    )
    with pytest.raises(SettingsError, match="advertise_address"):
        azure.replace(route="direct").with_preset()


def test_the_gateway_is_announced_counted_and_keeps_its_dedicated_node(start, batch_emulator, caplog):
    driver = start(route="gateway", max_nodes=3, node_idle_timeout=0.2)
    containers = driver.containers(2, cores=4)

    assert all(driver.run(container, ["true"]).ok and container.node.spot for container in containers)
    assert "dedicated" in caplog.text
    assert (driver.capacity(), driver.capacity(cores=4), len(batch_emulator.nodes())) == (11, 2, 3)
    for container in containers:
        container.release()
    until(lambda: [node["isDedicated"] for node in batch_emulator.nodes()] == [True])
    assert driver.run(driver.container(), ["true"]).ok
    driver.close()
    until(lambda: not batch_emulator.pools() and not batch_emulator.processes())
    assert batch_emulator.blobs() == []


def test_what_a_gateways_pool_cannot_hold_is_refused(start):
    with pytest.raises(SettingsError, match="caps such a pool at 100"):
        start(route="gateway", max_nodes=101)
    with pytest.raises(RequestTooLarge, match="gateway takes one slot"):
        start(route="gateway", max_nodes=1).request(1, cores=4)


def test_the_gateway_admits_nobody_else(start, batch_emulator):
    driver = start(route="gateway")
    container = driver.container()
    [endpoint] = batch_emulator.nodes()[0]["endpointConfiguration"]["inboundEndpoints"]

    async def intrude():
        key = asyncssh.generate_private_key("ssh-ed25519")
        address = endpoint["publicIPAddress"], endpoint["frontendPort"]
        await asyncssh.connect(
            *address, username="driver", client_keys=[key], known_hosts=None, config=None, agent_path=None
        )

    with pytest.raises(asyncssh.PermissionDenied):
        asyncio.run(intrude())
    assert driver.run(container, ["true"]).ok


@pytest.mark.parametrize("silent", [False, True], ids=["reset", "silently"])
def test_a_cut_longer_than_the_shim_timeout_loses_nothing(start, batch_emulator, tmp_path, silent):
    driver = start(route="gateway", heartbeat_interval=0.3, shim_timeout=3, connect_timeout=12)
    started = driver.started(driver.container(), gated(tmp_path / "go", "echo done"))

    batch_emulator.cut_endpoints(silent=silent)
    (tmp_path / "go").touch()
    driver.request(1, cores=4, timeout=None)
    assert "cannot reach it" in driver.next(Waiting, reason=WaitReason.GATEWAY_UNREACHABLE).message
    assert not alive(started.pid)
    batch_emulator.mend_endpoints()

    assert started.process.wait(PATIENCE).process.stdout == b"up\ndone\n"


def test_shims_find_the_gateway_again_after_it_moves(start, batch_emulator, tmp_path):
    batch_emulator.create_pool(
        "pool", spot=True, dedicated_nodes=2, slots=1, inter_node=True, inbound={"reef": 29300}
    )
    driver = start(route="gateway", pool_id="pool", heartbeat_interval=0.3)
    spot, dedicated = sorted(driver.containers(2), key=lambda container: not container.node.spot)
    process = driver.started(spot, gated(tmp_path / "go")).process
    dedicated.release()
    driver.next(Released)
    old_node = gateway_task(batch_emulator)["nodeInfo"]["nodeId"]

    batch_emulator.remove_node(old_node)
    (tmp_path / "go").touch()

    assert driver.run(spot, ["true"]).ok
    assert process.wait(PATIENCE).ok
    assert gateway_task(batch_emulator)["nodeInfo"]["nodeId"] == dedicated.node.id != old_node


def test_the_gateway_ends_the_job_when_the_driver_stays_away(batch_emulator):
    settings = batch_emulator.settings.replace(
        route="gateway", lease=None, heartbeat_interval=0.3, shim_timeout=3, orphan_timeout=3
    )
    code = """
from reef_azbatch import ResourceManager
manager = ResourceManager()
manager.request(1)
print(next(manager.events()), flush=True)
input()
"""
    with child([sys.executable, "-c", code], env=variables(settings), stdin=subprocess.PIPE) as driver:
        assert driver.stdout.readline()
        until(lambda: len(batch_emulator.tasks()) == 2)

    until(lambda: job_states(batch_emulator) == ["completed"] and not batch_emulator.pools())
    assert batch_emulator.jobs()[0]["executionInfo"]["terminateReason"] == "JMComplete"


def test_a_gateway_that_dies_ends_the_job_and_says_so(start, batch_emulator):
    driver = start(route="gateway")
    driver.container()

    batch_emulator.signal_task(driver.job_id, "gateway", signal.SIGKILL)

    lost = driver.next(Lost)
    assert (lost.cause, "gateway" in lost.message) == (Cause.JOB_ENDED, True)


def test_a_gateway_that_cannot_start_is_quoted(start, batch_emulator):
    batch_emulator.create_pool("pool", inter_node=True, inbound={"reef": 29300})
    first = start(route="gateway", pool_id="pool")
    container = first.container()
    second = start(route="gateway", pool_id="pool")
    second.request(1)

    assert "port (29300) is taken" in str(second.next(AllocationFailed).error)
    assert first.run(container, ["true"]).ok


def test_a_driver_behind_nat_counts_words_through_the_gateway_and_survives_a_cut(tmp_path):
    isolate = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("This machine does not let a test make network namespaces.")
    texts = [tmp_path / f"{number}.txt" for number in range(4)]
    for number, text in enumerate(texts):
        text.write_text("reef " * 1000 + "coral " * number)
    script = [
        sys.executable,
        PROJECT / "tests/support/behind_nat.py",
        PROJECT / "examples/word_count.py",
        *texts,
    ]

    done = subprocess.run([*isolate, *script], stdout=subprocess.PIPE, timeout=100, check=True)

    report = json.loads(done.stdout)
    assert " ".join(report["printed"].split()) == "4006 words, 2 different, in 4 files 4000 reef 6 coral"
    assert report["nodes_reach_driver"] is False
    assert report["new_links"] >= 1
    assert report["containers"] == 4
