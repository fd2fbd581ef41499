"""Forked children of a driver."""

import sys

import pytest
from driving import PATIENCE, child, job_states, until, variables

PRELUDE = """
import asyncio, gc, multiprocessing, os, signal, sys, time
from reef_azbatch import *

def forked(action):
    "The exit code of a child that does this, and then leaves as any program does."
    if not (pid := os.fork()):
        signal.alarm(40)
        action()
        sys.exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def refused(action):
    def attempt():
        try:
            action()
        except ReefError as error:
            os._exit(0 if "'spawn' or 'forkserver'" in str(error) else 3)
        os._exit(4)
    return forked(attempt) == 0

def one_container(manager):
    manager.request(1)
    return next(event.container for event in manager.events() if isinstance(event, Allocated))

def run_a_job():
    with ResourceManager() as manager:
        assert one_container(manager).launch(["true"]).wait().ok
"""


def run(emulator, code):
    with child([sys.executable, "-c", PRELUDE + code], env=variables(emulator.settings)) as process:
        _, errors = process.communicate(timeout=2 * PATIENCE)
    assert process.returncode == 0, errors
    until(lambda: "active" not in job_states(emulator))


def test_a_forked_child_is_refused_at_once_with_the_remedy(batch_emulator):
    code = """
async def awaited(process):
    await process

unopened = ResourceManager()
with ResourceManager() as manager:
    container = one_container(manager)
    finished, running = container.launch(["echo", "hello"]), container.launch(["sleep", "600"])
    finished.wait()
    actions = [
        lambda: manager.request(1),
        lambda: list(manager.events()),
        lambda: manager.set_timer(1),
        lambda: unopened.job_id,
        running.wait,
        running.stop,
        container.release,
        lambda: container.launch(["true"]),
        lambda: asyncio.run(awaited(running)),
        lambda: list(running.output()),
        run_a_job,
    ]
    for number, action in enumerate(actions):
        assert refused(action), number
    assert forked(lambda: os._exit((finished.wait().ok, finished.stdout) != (True, b"hello\\n"))) == 0
assert refused(run_a_job)
"""
    run(batch_emulator, code)

    assert len(batch_emulator.jobs()) == 1


@pytest.mark.slow
def test_no_way_out_of_a_forked_child_harms_the_job(batch_emulator):
    code = """
with ResourceManager() as manager:
    container = one_container(manager)
    running = container.launch(["sleep", "600"])
    # Each of the first three leaves the `with` block, and then the interpreter.
    assert forked(gc.collect) == 0
    assert forked(lambda: 1 / 0) == 1
    assert forked(lambda: signal.raise_signal(signal.SIGINT)) == -signal.SIGINT
    assert forked(manager.close) == 0
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        assert forked(lambda: signal.raise_signal(number)) == -number
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]

    assert one_container(manager).launch(["true"]).wait().ok
    assert not running.done
"""
    run(batch_emulator, code)


@pytest.mark.slow
def test_a_child_s_exit_leaves_the_parent_its_modules(batch_emulator):
    code = """
open("helper.py", "w").close()
with ResourceManager(Settings.load(modules=["helper.py"])) as manager:
    assert forked(int) == 0
    assert one_container(manager).launch(["python", "-c", "import helper"]).wait().ok
"""
    run(batch_emulator, code)


def test_a_child_s_exit_leaves_the_parent_its_output(batch_emulator):
    code = """
from reef_azbatch.driver.output import Output, Spool
pieces = [Output("stdout", data) for data in (b"a" * 300_000, b"b", b"c", b"d")]
spool = Spool(10**6)
for piece in pieces[:3]:
    spool.append(piece)
reader = spool.read(follow=False)
next(reader), next(reader)
assert forked(int) == 0
spool.append(pieces[3])
assert list(spool.read(follow=False)) == pieces
"""
    run(batch_emulator, code)


@pytest.mark.slow
def test_a_child_that_is_forked_before_any_use_runs_a_job(batch_emulator):
    code = """
import reef_azbatch.driver.lifetime
manager = ResourceManager()
assert forked(run_a_job) == 0
assert forked(lambda: one_container(manager)) == 0
run_a_job()
"""
    run(batch_emulator, code)

    assert len(batch_emulator.jobs()) == 3


@pytest.mark.slow
def test_submitted_jobs_and_sweeps_work_from_a_forked_child(batch_emulator):
    code = """
from reef_azbatch import jobs

def detach():
    open("driver.py", "w").write("pass")
    job, sweep = jobs.submit("driver.py", send_keys=True), Sweep.start(abs, [-1], send_keys=True)
    assert job.wait().ok and sweep.wait().state == "succeeded"
    assert [result.value for result in sweep.results()] == [1]

with ResourceManager() as manager:
    container = one_container(manager)
    assert forked(detach) == 0
    assert container.launch(["true"]).wait().ok
"""
    run(batch_emulator, code)
