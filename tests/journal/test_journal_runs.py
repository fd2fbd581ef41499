"""Real drivers, and what their journals then say."""

import os
import sys
import time

from driving import child, cli, python, until, variables

from reef_azbatch import Executor, Exited, LaunchFailed, Lost
from reef_azbatch.journal.reader import read_journal
from reef_azbatch.journal.usage import measure


def only_journal(folder):
    (path,) = folder.glob("*.jsonl")
    return path


def test_a_run_with_a_failure_and_an_eviction_is_told_without_its_secrets(
    start, batch_emulator, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("REEF_AZBATCH_JOURNAL")
    driver = start(journal="on", env={"JOB": "secret-of-the-job"})
    container = driver.container()
    driver.run(container, ["sh", "-c", "echo secret-of-a-success >&2", "secret-argument"], config="secret")
    leak = 'echo "<b>boom $JOB $OWN https://host/blob?sig=secret" >&2; exit 3'
    driver.run(container, ["/bin/sh", "-c", leak], env={"OWN": "secret-of-the-launch"})
    driver.started(container, ["sleep", "60"])
    batch_emulator.preempt(container.node.id)
    driver.next(Lost)
    driver.finish()

    path = only_journal(tmp_path / "state/reef-azbatch/journals")
    run = read_journal(path)
    assert "secret" not in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600
    assert run.closed
    assert [failure.title for failure in run.failures] == [
        "sh exited with code 3",
        "Container lost (preempted)",
    ]
    assert run.totals["processes"] == 3
    usage = measure(run)
    assert 0 < usage.busy < usage.spot < run.end
    assert usage.dedicated == 0

    (page := tmp_path / "reef-report.html").touch()
    page.chmod(0o644)
    assert cli("report").returncode == 0
    assert "&lt;b&gt;boom *** ***" in page.read_text()
    assert page.stat().st_mode & 0o777 == 0o600


def test_an_executors_containers_are_busy_only_during_calls(batch_emulator, tmp_path):
    with Executor(1, settings=batch_emulator.settings.replace(journal=tmp_path)) as pool:
        pool.submit(time.sleep, 0.2).result()
        assert pool.submit(int, "no number").exception()
        assert pool.submit(os._exit, 0).exception()

    run = read_journal(only_journal(tmp_path))
    usage = measure(run)
    assert usage.busy >= 0.19
    assert usage.idle > 0
    assert (run.totals["calls"], run.totals["raised"]) == (2, 1)
    assert {failure.title for failure in run.failures} == {"evaluator exited with code 0 during a call"}


def test_missing_outputs_are_a_failure_only_of_a_process_that_finished(start, tmp_path):
    driver = start(journal=tmp_path)
    container = driver.container()
    for command in ("false", "true"):
        driver.run(container, [command], outputs=["missing.txt"])
    driver.started(container, ["sleep", "60"], outputs=["missing.txt"]).process.stop()
    assert driver.next(Exited).output_errors
    container.launch(["tool --key a/secret"])
    driver.next(LaunchFailed)
    driver.finish()

    run = read_journal(only_journal(tmp_path))
    assert run.totals["failures"] == 3
    assert [failure.title for failure in run.failures] == [
        "false exited with code 1",
        "true had outputs that did not arrive",
        "tool could not be started",
    ]


def test_a_killed_driver_leaves_a_journal_that_opens(batch_emulator, tmp_path):
    script = """if True:
        from reef_azbatch import Allocated, ResourceManager
        with ResourceManager() as manager:
            manager.request(1)
            for event in manager.events():
                if isinstance(event, Allocated):
                    event.container.launch(["sleep", "60"])
    """
    settings = batch_emulator.settings.replace(journal=tmp_path)
    with child([sys.executable, "-c", script], env=variables(settings)):
        until(lambda: any('"load"' in path.read_text() for path in tmp_path.glob("*.jsonl")))

    run = read_journal(only_journal(tmp_path))
    assert not run.closed
    assert run.containers["c1"].steps[-1][1] == 1


def test_a_journal_that_cannot_be_written_costs_one_warning(start, tmp_path, caplog):
    (tmp_path / "a file").touch()
    driver = start(journal="a file/journals")
    assert driver.run(driver.container(), python("")).ok
    driver.finish()

    assert caplog.text.count("cannot be written") == 1


def test_the_fixture_switches_the_journal_off(start, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    start().finish()
    assert not list(tmp_path.rglob("*.jsonl"))
