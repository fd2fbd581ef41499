"""A gang drops nothing, never succeeds without its output, and does not wait in silence."""

import pytest
from driving import PATIENCE, cli, until, variables

from reef_azbatch import BadInput, Gang, GangFailed, GangRestarting


def shell(script):
    return ["sh", "-c", script]


def printed(exits):
    return [exited.process.stdout.decode() for exited in exits]


def test_a_gang_whose_output_is_missing_has_failed_and_is_not_restarted(shared_driver):
    command = shell("[ $RANK = 1 ] || touch model")
    gang = Gang(shared_driver, 2, command, outputs=["model", "scores"], restarts=1)

    with pytest.raises(GangFailed, match=r"output is missing.*'scores' matched nothing"):
        gang.wait(PATIENCE)

    assert (gang.restarted, len(gang.output_errors)) == (0, 2)
    assert (gang.exits[0].outputs / "model").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("script", "code"), [("touch model; rmdir ckpt", 0), ("true", 1)])
def test_run_needs_its_outputs_but_not_a_finished_run_s_checkpoint(batch_emulator, script, code):
    options = ["--gang", "-n", 2, "--checkpoint", "ckpt", "--output", "model"]

    done = cli("run", *options, *shell(script), env=variables(batch_emulator.settings))

    assert (done.returncode, done.stderr.count("matched nothing")) == (code, 2 * code)


def test_gangs_that_are_awaited_in_turn_each_run_with_what_they_were_given(shared_driver):
    env, gangs = {}, []
    for rate in ("1", "2", "3"):
        env["RATE"] = rate
        gangs.append(Gang(shared_driver, 1, shell("echo $RATE; [ $RATE != 2 ]"), env=env))

    assert printed(gangs[2].wait(PATIENCE)) == ["3\n"]
    assert printed(gangs[0].wait(PATIENCE)) == ["1\n"]
    with pytest.raises(GangFailed, match="exited with code 1"):
        gangs[1].wait(PATIENCE)


def test_a_gang_that_never_saw_its_events_has_not_succeeded(start):
    driver = start()
    gang = Gang(driver, 1, ["true"])
    driver.finish()

    with pytest.raises(GangFailed, match="read elsewhere"):
        gang.wait(PATIENCE)


def test_a_launch_that_is_refused_gives_the_containers_back(shared_driver):
    gang = Gang(shared_driver, 2, ["true"], outputs="out", output_folder="x" * 200, restarts=1)

    with pytest.raises(GangFailed, match="could not be launched"):
        gang.wait(PATIENCE)

    assert (gang.done, gang.restarted, list(shared_driver.events(timeout=PATIENCE))) == (True, 0, [])


def test_output_goes_to_no_callback_that_would_be_passed_over(shared_driver):
    with pytest.raises(BadInput, match="only one"):
        Gang(shared_driver, 1, ["true"], on_output=print, on_rank_output=print).wait(PATIENCE)


def test_a_restart_keeps_the_whole_checkpoint_and_names_what_it_could_not(shared_driver):
    first = "mkdir ckpt/empty; touch ckpt/.env; ln -s /nowhere ckpt/latest; exit 1"
    command = shell(f"[ $REEF_RESTART = 1 ] || {{ {first}; }}; ls -A ckpt")
    gang = Gang(shared_driver, 1, command, checkpoint="ckpt", restarts=1)

    [restarting] = [event for event in gang.events(timeout=PATIENCE) if isinstance(event, GangRestarting)]

    assert printed(gang.exits) == [".env\nempty\n"]
    assert "'ckpt/latest' was skipped" in restarting.message


@pytest.mark.slow
def test_a_gang_that_leaves_at_its_eviction_signal_has_not_finished(start, batch_emulator):
    command = shell("trap 'exit 0' USR1; echo up; while sleep 0.02; do :; done")
    gang = Gang(start(), 1, command, eviction_signal="SIGUSR1", on_rank_output=lambda *_: evict())

    def evict():
        batch_emulator.announce_eviction(batch_emulator.nodes()[0]["id"])

    with pytest.raises(GangFailed, match="eviction"):
        gang.wait(PATIENCE)


@pytest.mark.slow
def test_a_wait_for_nodes_is_explained(start, batch_emulator, caplog):
    batch_emulator.configure(node_quota=0)
    driver = start()
    gang = Gang(driver, 2, ["true"])

    def is_explained():
        with pytest.raises(TimeoutError):
            gang.wait(0.1)
        return "Waiting for 2 containers" in caplog.text and "AccountCoreQuotaReached" in caplog.text

    until(is_explained)
