"""`Gang` and `run --gang` on the emulator."""

import asyncio
import json
import os
import signal
from collections import defaultdict
from pathlib import Path

import pytest
from azure.storage.blob import BlobServiceClient
from driving import CLI, PATIENCE, child, cli, job_states, python, until, variables

from reef_azbatch import EndReason, Exited, Gang, GangFailed, GangRestarting, GangStarted

pytestmark = pytest.mark.slow

# All ranks meet at rank 0's address. The first time they then wait for ever, as in a collective.
MEET = """
import os, socket, time
env = os.environ
master = env["MASTER_ADDR"], int(env["MASTER_PORT"])
open(f"ckpt/{env['RANK']}-{env['REEF_RESTART']}", "w").close()
if env["RANK"] == "0":
    server = socket.create_server(master)
    links = [server.accept() for _ in range(int(env["WORLD_SIZE"]) - 1)]
else:
    while (link := socket.socket()).connect_ex(master):
        time.sleep(0.02)
print(*sorted(os.listdir("ckpt")))
while env["REEF_RESTART"] == "0":
    time.sleep(1)
"""


@pytest.mark.parametrize(
    ("victim", "notice", "route"),
    [
        (2, 0, "direct"),
        (0, 0, "direct"),
        (0, 4, "direct"),
        (2, 0, "gateway"),
    ],
)
def test_an_eviction_stops_the_rest_and_the_gang_forms_again_at_a_new_address(
    start, batch_emulator, victim, notice, route
):
    said = defaultdict(bytes)

    def listen(rank, output):
        said[rank] += output.data

    options = {"distinct_nodes": True, "restarts": 1, "checkpoint": "ckpt", "on_rank_output": listen}
    gang = Gang(start(max_nodes=4, route=route), 3, python(MEET), **options)
    events = gang.events(timeout=PATIENCE)
    first = next(event for event in events if isinstance(event, GangStarted))
    until(lambda: len(said) == 3)
    evicted = first.containers[victim].node

    batch_emulator.preempt(evicted.id, notice=notice)
    rest = list(events)

    assert len({container.node.id for container in first.containers}) == 3
    saved = [rank for rank in range(3) if notice or rank != victim]
    stopped = [e.process.tag for e in rest if isinstance(e, Exited) and e.reason is EndReason.STOPPED]
    assert sorted(stopped) == saved
    [restarting] = [event for event in rest if isinstance(event, GangRestarting)]
    assert evicted.id in restarting.message
    [second] = [event for event in rest if isinstance(event, GangStarted)]
    assert second.master != first.master
    assert evicted not in second.containers[0].peers
    assert [exited.ok for exited in gang.wait()] == [True] * 3
    for rank in range(3):
        found = said[rank].decode().splitlines()[-1].split()
        assert found == sorted([f"{rank}-1", *(f"{each}-0" for each in saved)])


# Rank 0 first writes files of each size class, a nanosecond apart. Later attempts only look.
TIMES = """
import glob, json, os, sys, time
if os.listdir("ckpt"):
    found = {path: os.stat(path) for path in glob.glob("ckpt/**/*", recursive=True)}
    print(json.dumps({path: [status.st_mtime_ns, status.st_nlink] for path, status in found.items()}))
elif os.environ["RANK"] == "0":
    os.makedirs("new/step")
    sizes = {"z": 1, "step/large": 17 << 20, "twin": 17 << 20, "step/medium": 2 << 20, "a": 1}
    sizes |= {f"step/{number}": 1 << 20 for number in range(17)}
    for name, size in sizes.items():
        with open(f"new/{name}", "wb") as file:
            file.truncate(size)
    times = {name: 1_700_000_000_123_456_789 + number for number, name in enumerate([*sizes, "step"])}
    for name, time_ns in times.items():
        os.utime(f"new/{name}", ns=(time_ns, time_ns))
    os.rename("new", "ckpt")
    with open(sys.argv[1] + ".new", "w") as file:
        json.dump({f"ckpt/{name}": time_ns for name, time_ns in times.items()}, file)
    os.rename(sys.argv[1] + ".new", sys.argv[1])
    time.sleep(600) if sys.argv[2] == "lost" else sys.exit(1)
"""


@pytest.mark.parametrize("end", ["failed", "lost"])
def test_a_checkpoint_keeps_its_times_through_a_restart_and_a_resume(start, batch_emulator, tmp_path, end):
    def seen(gang):
        found = [json.loads(exited.process.stdout) for exited in gang.wait(PATIENCE)]
        assert all(each[f"ckpt/step/{name}"][1] > 1 for each in found for name in ("large", "0"))
        return [{path: time_ns for path, (time_ns, _) in each.items()} for each in found]

    def blobs(container):
        return [
            blob.name for blob in storage.get_container_client(container).list_blobs() if blob.size > 2**24
        ]

    manager, command = start(), [*python(TIMES), str(tmp_path / "times"), end]
    with BlobServiceClient.from_connection_string(manager.settings.storage_connection_string) as storage:
        gang = Gang(manager, 2, command, restarts=1, checkpoint="ckpt")
        if end == "lost":
            first = next(event for event in gang.events(timeout=PATIENCE) if isinstance(event, GangStarted))
            until(lambda: blobs("reef-outputs"))
            batch_emulator.preempt(first.containers[0].node.id, notice=0)
        restarted, times = seen(gang), json.loads((tmp_path / "times").read_text())
        assert restarted == [times] * 2

        uploaded = blobs("reef-inputs")
        times["ckpt/step/large"] += 10**9
        os.utime(gang.checkpoint / "step/large", ns=(0, times["ckpt/step/large"]))
        assert seen(Gang(manager, 2, command, checkpoint="ckpt", resume_from=gang.checkpoint)) == [times] * 2
        assert blobs("reef-inputs") == uploaded


def test_run_tells_where_the_copies_of_other_ranks_are(batch_emulator):
    run = ["run", "--gang", "-n", 2, "--checkpoint", "ckpt"]

    done = cli(*run, "sh", "-c", "echo $RANK >ckpt/rng", env=variables(batch_emulator.settings))

    assert (done.returncode, done.stderr.count("different content to ckpt/rng")) == (0, 1)
    [listing] = Path().glob("**/*.other-copies.txt")
    assert Path(listing.read_text().strip()).read_text() == "1\n"


def test_device_number_local_rank_is_each_ranks_own_gpu(start):
    show = ["sh", "-c", "echo $LOCAL_RANK $LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES $GLOO_SOCKET_IFNAME"]
    gang = Gang(start(node_gpus=4, max_nodes=1), 2, show, gpus=2, env={"GLOO_SOCKET_IFNAME": "mine"})
    exits = gang.wait(PATIENCE)

    first, second = (exited.process.stdout.decode().split() for exited in exits)

    assert (first[:2], second[:2]) == (["0", "2"], ["1", "2"])
    assert first[2:] == second[2:]
    assert sorted(first[2].split(",")) == ["0", "1", "2", "3"]
    assert first[3] == "mine"


def test_a_gang_that_is_stopped_does_not_restart(start):
    gang = Gang(start(), 1, ["sleep", "600"], restarts=5)

    async def follow():
        async for event in gang.events(timeout=PATIENCE):
            if isinstance(event, GangStarted):
                gang.stop()

    with pytest.raises(GangFailed, match="was stopped"):
        asyncio.run(follow())
    assert (gang.done, gang.restarted) == (True, 0)


def test_run_gives_up_after_its_restarts_with_the_failed_ranks_code(batch_emulator):
    script = "if [ $RANK = 1 ]; then echo try $REEF_RESTART of $WORLD_SIZE; exit 7; fi; exec sleep 600"

    done = cli(
        "run", "--gang", "-n", 2, "--restarts", 1, "sh", "-c", script, env=variables(batch_emulator.settings)
    )

    assert (done.returncode, done.stdout) == (7, "[1] try 0 of 2\n[1] try 1 of 2\n")
    assert "Rank 1 exited with code 7. Restart 1 of 1." in done.stderr
    assert "Giving up after 1 restart." in done.stderr
    assert job_states(batch_emulator) == ["completed"]


def test_ctrl_c_keeps_a_checkpoint_that_a_later_run_resumes_from(batch_emulator):
    env = variables(batch_emulator.settings)
    run = ["run", "--gang", "-n", "2", "--checkpoint", "ckpt"]
    with child([*CLI, *run, "sh", "-c", "echo $RANK >ckpt/$RANK; echo up; exec sleep 600"], env=env) as first:
        assert all(first.stdout.readline().endswith("up\n") for _ in range(2))
        first.send_signal(signal.SIGINT)
        _, errors = first.communicate(timeout=PATIENCE)
    assert first.returncode == 130
    kept = errors.partition("The checkpoint is in ")[2].strip()

    script = "[ $RANK = 1 ] || cat ckpt/* >result"
    done = cli(*run, "--resume-from", kept, "--output", "result", "sh", "-c", script, env=env)

    assert done.returncode == 0, done.stderr
    assert [path.read_text() for path in Path().glob("**/rank-0/result")] == ["0\n1\n"]
    assert Path(kept, "0").exists()


def test_the_end_of_the_job_is_told_once_and_not_restarted(start, batch_emulator):
    driver, said = start(), []
    gang = Gang(driver, 1, ["sh", "-c", "echo up; sleep 600"], restarts=1, on_output=said.append)
    events = gang.events(timeout=PATIENCE)
    next(event for event in events if isinstance(event, GangStarted))
    until(lambda: said)

    batch_emulator.terminate_job(driver.job_id)

    with pytest.raises(GangFailed) as caught:
        list(events)
    assert (str(caught.value).count("terminated from outside"), gang.restarted) == (1, 0)
