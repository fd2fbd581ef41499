"""Faults that are known and still open. Each test asks for the right outcome; drop its mark with the fix."""

import json
import re
from pathlib import Path

import pytest
from azure.storage.blob import BlobServiceClient
from driving import CLI, PATIENCE, child, cli, python, until, variables

from reef_azbatch import Executor, Sweep

# They run to show that they still fail, which need not hold up every run of the suite.
pytestmark = pytest.mark.slow
A_FEW_NODES = 5


class KnownFault(AssertionError):
    """Only this counts as the expected failure, so that a test that is broken in another way shows."""


def still_open(reason):
    return pytest.mark.xfail(strict=True, raises=KnownFault, reason=reason)


def break_each_node(emulator, has_ended):
    """Makes each node unusable on which the work leaves a file `on-NODE`, until the work has ended."""
    broken = []
    while True:
        until(lambda: has_ended() or any(Path().glob("on-*")))
        if has_ended():
            return
        if len(broken) == A_FEW_NODES:
            raise KnownFault(f"It has made {len(broken)} nodes unusable, and runs again.")
        if broken:
            emulator.remove_node(broken[-1])  # A pool with more of them would stop growing.
        [mark] = Path().glob("on-*")
        mark.unlink()
        broken.append(mark.name.removeprefix("on-"))
        emulator.make_unusable(broken[-1], "DiskFull")


@still_open("An item that makes its node unusable each time runs again without limit.")
def test_an_item_that_breaks_its_nodes_fails_alone_with_the_cause(batch_emulator, tmp_path):
    Path("items").write_text("before\nfills\nafter\n")
    script = f'[ "$1" != fills ] || {{ touch "{tmp_path}/on-$AZ_BATCH_NODE_ID"; exec sleep 600; }}'
    command = [*CLI, "map", "-n", "1", "--items", "items", "--results", "out", "sh", "-c", script, "sh", "{}"]

    with child(command, env=variables(batch_emulator.settings)) as sweep:
        break_each_node(batch_emulator, lambda: sweep.poll() is not None)

    [failure] = [json.loads(path.read_text()) for path in Path("out").glob("failed/*/result.json")]
    assert (sweep.returncode, failure["item"], "DiskFull" in failure["message"]) == (1, "fills", True)
    assert sorted(path.name for path in Path("out/done").iterdir()) == ["1", "3"]


@still_open("A call that makes its node unusable each time runs again without limit.")
def test_a_call_that_breaks_its_nodes_fails_alone_with_the_cause(batch_emulator, tmp_path):
    def fill():
        import os
        import time

        (tmp_path / f"on-{os.environ['AZ_BATCH_NODE_ID']}").touch()
        time.sleep(600)

    with Executor(1, settings=batch_emulator.settings) as pool:
        try:
            before, fills, after = pool.submit(abs, -1), pool.submit(fill), pool.submit(abs, -2)
            break_each_node(batch_emulator, fills.done)

            assert "DiskFull" in str(fills.exception())
            assert (before.result(PATIENCE), after.result(PATIENCE)) == (1, 2)
        finally:
            pool.manager.close()  # Leaving the block would wait for the call.


def blobs_holding(text, settings):
    storage = BlobServiceClient.from_connection_string(settings.storage_connection_string)
    containers = [storage.get_container_client(each.name) for each in storage.list_containers()]
    return [
        name
        for container in containers
        for name in container.list_blob_names()
        if text.encode() in container.download_blob(name).readall()
    ]


@still_open("A detached sweep's variables stay in storage until every item has succeeded.")
def test_a_detached_sweep_s_secrets_end_with_its_job_and_resume_takes_them_anew(batch_emulator):
    Path("items").write_text("open\nguarded\n")
    settings, env = batch_emulator.settings, variables(batch_emulator.settings)
    command = ["sh", "-c", '[ "$1" = open ] || [ "${TOKEN#*-}" = renewed ]', "sh", "{}"]
    start = ["map", "--detach", "--send-keys", "--items", "items", "--env", "TOKEN=hunter2-expired"]
    sweep = Sweep(cli(*start, *command, env=env).stdout.strip(), settings)
    progress = sweep.wait(PATIENCE)
    assert (progress.done, progress.failed) == (1, 1)

    if kept := blobs_holding("hunter2", settings):
        raise KnownFault(f"The secret is still in {kept}.")
    resumed = cli("resume", "--send-keys", "--env", "TOKEN=hunter2-renewed", sweep.id, env=env)

    assert resumed.returncode == 0, resumed.stderr
    assert (sweep.wait(PATIENCE).state, blobs_holding("hunter2", settings)) == ("succeeded", [])


# It saves ten times a second, and after a restart says where it would go on from.
TRAIN = """
import itertools, os, pathlib, time
saved = pathlib.Path("ckpt", os.environ["RANK"])
if os.environ["REEF_RESTART"] != "0":
    print("resumed at", saved.read_text() if saved.exists() else 0)
    raise SystemExit
for step in itertools.count(1):
    pathlib.Path("next").write_text(str(step))
    os.replace("next", saved)
    print("saved", step, "on", os.environ["AZ_BATCH_NODE_ID"], flush=True)
    time.sleep(0.1)
"""


@still_open("A checkpoint leaves its node only when a rank ends, so an eviction without notice loses it.")
def test_a_gang_on_one_node_resumes_from_a_recent_checkpoint_after_a_sudden_eviction(batch_emulator):
    command = [*CLI, "run", "--gang", "-n", "2", "--restarts", "1", "--checkpoint", "ckpt", *python(TRAIN)]

    with child(command, env=variables(batch_emulator.settings)) as run:
        lines = (line for line in run.stdout if "saved 50 on" in line)
        [node] = {next(lines).split()[-1] for _ in range(2)}
        batch_emulator.preempt(node)
        output, errors = run.communicate(timeout=PATIENCE)

    steps = [int(step) for step in re.findall(r"resumed at (\d+)", output)]
    assert (run.returncode, len(steps)) == (0, 2), errors
    if steps == [0, 0]:
        raise KnownFault("Both ranks started again from step 0.")
    assert min(steps) >= 10
