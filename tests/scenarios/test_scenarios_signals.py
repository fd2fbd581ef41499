"""A driver that gets SIGTERM or SIGHUP, and what `clean` says of a job that is still live."""

import json
import os
import pty
import shlex
import signal
import sys
from pathlib import Path

import pytest
from driving import CLI, PATIENCE, Driver, child, cli, job_states, until, variables

from reef_azbatch import jobs

slow = pytest.mark.slow

PRELUDE = """
import asyncio, os, signal, sys, threading, time
from pathlib import Path
from reef_azbatch import *

def work(up):
    Path(up).touch()
    time.sleep(600)

UP = os.path.abspath("up")

def launch(manager):
    manager.request(1)
    container = next(event.container for event in manager.events() if isinstance(event, Allocated))
    return container.launch(["sh", "-c", 'echo so far > out; touch "$0"; sleep 600', UP], outputs=["out"])
"""
DRIVERS = {
    "with": """
with ResourceManager() as manager:
    try:
        launch(manager).wait()
    finally:
        print("went on")
""",
    "executor": """
with Executor(1) as executor:
    executor.submit(work, UP).result()
""",
    "bare": "launch(ResourceManager()); time.sleep(600)",
    "asyncio": """
async def main():
    async with ResourceManager() as manager:
        await launch(manager)
asyncio.run(main())
""",
    "exiting": "Executor(1).submit(work, UP)",
    "thread": """
def drive():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name in ("wait", "start"):
        time.sleep(0.01)
    with ResourceManager() as manager:
        launch(manager).wait()
thread = threading.Thread(target=drive)
thread.start()
thread.join()
""",
    "thread beside a sleeper": """
def drive():
    with ResourceManager() as manager:
        launch(manager).wait()
threading.Timer(0.2, drive).start()
time.sleep(600)
""",
    "holding a lock": """
manager = ResourceManager()
launch(manager)
while not os.path.exists(UP):
    time.sleep(0.01)
with manager._dispatcher.lock:
    Path("held").touch()
    time.sleep(2)
time.sleep(600)
""",
    "submitting": """
executor = Executor(2)
executor.submit(work, UP)
while True:
    executor.submit(abs, 1).cancel()
""",
    "dask": """
from distributed import Client
from reef_azbatch.integrations.dask import BatchCluster
with BatchCluster(1, dashboard_address=None) as cluster, Client(cluster) as client:
    client.submit(work, UP).result()
""",
    "joblib": """
import joblib, reef_azbatch.integrations.joblib
with joblib.parallel_config(backend="azbatch"):
    joblib.Parallel(2)(joblib.delayed(work)(UP) for _ in range(2))
""",
}


def driver(emulator, code):
    return child([sys.executable, "-c", PRELUDE + code], env=variables(emulator.settings))


def wait_until_up(process):
    until(lambda: Path("up").exists() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("with", signal.SIGTERM),
        ("executor", signal.SIGHUP),
        *(pytest.param(name, signal.SIGTERM, marks=slow) for name in list(DRIVERS)[2:]),
    ],
)
def test_the_signal_ends_the_job_and_then_the_driver(batch_emulator, name, number):
    with driver(batch_emulator, DRIVERS[name]) as process:
        wait_until_up(process)
        if name == "holding a lock":
            until(Path("held").exists)

        process.send_signal(number)

        assert process.wait(PATIENCE) == -number
        assert "active" not in job_states(batch_emulator)
        assert "went on" not in process.stdout.read()
    if "launch(" in DRIVERS[name]:
        # On a slow machine the time for collecting may run out, and then they are in storage.
        collected = [path.read_text() for path in batch_emulator.settings.results_dir.rglob("out")]
        assert collected == ["so far\n"] or batch_emulator.blobs("reef-outputs")
    until(lambda: not batch_emulator.pools() and not batch_emulator.processes())


@slow
def test_neither_a_stubborn_process_nor_repeated_signals_keep_the_job(batch_emulator):
    code = """
manager = ResourceManager(Settings.load(stop_grace=600))
manager.request(1)
container = next(event.container for event in manager.events() if isinstance(event, Allocated))
container.launch(["sh", "-c", 'trap "" TERM; touch "$0"; sleep 600', UP]).wait()
"""
    with driver(batch_emulator, code) as process:
        wait_until_up(process)

        until(lambda: process.terminate() or process.poll() is not None)

        assert process.returncode == -signal.SIGTERM
        assert "active" not in job_states(batch_emulator)


@slow
def test_a_job_that_cannot_be_ended_is_named(batch_emulator):
    with driver(batch_emulator, DRIVERS["bare"]) as process:
        wait_until_up(process)
        batch_emulator.fail("terminate_job", status=403)

        process.terminate()

        assert process.wait(PATIENCE) == -signal.SIGTERM
        assert f"--job-id {batch_emulator.jobs()[0]['id']}" in process.stderr.read()


@slow
def test_handlers_are_only_for_unhandled_signals_and_only_while_a_job_is_open(batch_emulator):
    code = """
import faulthandler, multiprocessing
def handlers():
    return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGHUP)
DEFAULT = signal.SIG_DFL, signal.SIG_DFL

with ResourceManager():
    with ResourceManager():
        pass
    assert signal.SIG_DFL not in handlers()
    for _ in range(20):
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        forked.start()
        forked.terminate()
        forked.join()
        assert forked.exitcode == -signal.SIGTERM
    if not (pid := os.fork()):
        os._exit(handlers() != DEFAULT)
    assert os.waitpid(pid, 0)[1] == 0
assert handlers() == DEFAULT

with Executor(1):  # Its job is closed by another thread.
    assert signal.SIG_DFL not in handlers()
assert handlers() == DEFAULT

ResourceManager()  # Never opened.
assert handlers() == DEFAULT

with ResourceManager():
    replaced = signal.signal(signal.SIGTERM, lambda *args: replaced(*args))
    signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, signal.SIG_DFL)

signal.signal(signal.SIGHUP, signal.SIG_IGN)
with ResourceManager():
    signal.signal(signal.SIGTERM, print)
assert handlers() == (print, signal.SIG_IGN)
with ResourceManager():
    assert handlers() == (print, signal.SIG_IGN)

signal.signal(signal.SIGTERM, signal.SIG_DFL)
faulthandler.register(signal.SIGTERM)
with ResourceManager():
    signal.raise_signal(signal.SIGTERM)
"""
    with driver(batch_emulator, code) as process:
        assert process.wait(PATIENCE) == 0, process.stderr.read()


@slow
@pytest.mark.parametrize("command", [["run"], ["map", "--items", "items"]])
def test_closing_the_terminal_ends_the_job_of_a_command(batch_emulator, tmp_path, command):
    Path("items").write_text("one\n")
    chatty = ["sh", "-c", 'touch "$0"; while echo more; do sleep 0.05; done', str(tmp_path / "up")]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with child([*CLI, *command, "--", *chatty], env=variables(batch_emulator.settings), **streams) as process:
        os.close(theirs)
        until(Path("up").exists)

        os.close(ours)
        for _ in range(2):  # One from the shell, and one from the kernel.
            process.send_signal(signal.SIGHUP)

        process.wait(PATIENCE)
        assert "active" not in job_states(batch_emulator)


@pytest.mark.slow
def test_clean_names_the_live_jobs_that_it_leaves_and_how_to_cancel_them(batch_emulator):
    settings = batch_emulator.settings
    names = ("endpoint", "account", "access_key", "storage_connection_string")
    Path("my account.toml").write_text("".join(f"{name} = '{getattr(settings, name)}'\n" for name in names))
    with Driver(settings) as live:
        text = cli("clean", "--settings", "my account.toml").stdout
        assert f"Left live job {live.job_id}" in text
        (entry,) = json.loads(cli("clean", "--json", "--settings", "my account.toml").stdout)
        assert (entry["kind"], entry["name"], entry["state"]) == ("left", live.job_id, "live")
        assert entry["cancel"] in text
        cleaned = jobs.clean(settings)
        assert (cleaned, [job.id for job in cleaned.left]) == ([], [live.job_id])

        assert cli(*shlex.split(entry["cancel"])[1:]).returncode == 0

        assert "active" not in job_states(batch_emulator)
        assert not jobs.clean(settings, dry_run=True).left
