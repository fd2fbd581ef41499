"""An executor neither hangs, nor wastes, nor keeps silent."""

import os
import signal
import sys
import textwrap
import time
from concurrent.futures import wait

import pytest
from driving import PATIENCE, child, job_states, until, variables
from slow_link import slow_link

from reef_azbatch import CallStopped, CallTimeout, Evaluator, Executor, current_call


def script(text, settings):
    return child([sys.executable, "-c", textwrap.dedent(text)], env=variables(settings))


@pytest.mark.slow
def test_a_stopped_driver_times_no_call_out(batch_emulator):
    code = """
        import time
        from reef_azbatch import Executor
        with Executor(1) as pool:
            # A result this large is still on its way when the driver wakes.
            work = lambda: print("running") or time.sleep(1) or bytes(30 << 20)
            print("error", pool.options(timeout=3).submit(work).exception())
    """
    with (
        slow_link(0.2) as link,
        script(code, batch_emulator.settings.replace(shim_timeout=4, **link)) as driver,
    ):
        assert driver.stdout.readline() == "running\n"
        driver.send_signal(signal.SIGSTOP)
        time.sleep(9)  # The fault itself.
        driver.send_signal(signal.SIGCONT)

        assert [line for line in driver.stdout if line.startswith("error")] == ["error None\n"]


@pytest.mark.slow
def test_a_call_that_takes_over_the_alarm_is_still_timed_out(batch_emulator):
    def defiant():
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        time.sleep(600)

    with Executor(1, settings=batch_emulator.settings) as pool:
        assert isinstance(pool.options(timeout=0.5).submit(defiant).exception(PATIENCE), CallTimeout)
        assert pool.submit(int).result(PATIENCE) == 0


@pytest.mark.parametrize("kind", ["Executor", pytest.param("Evaluator", marks=pytest.mark.slow)])
def test_cancelling_a_thousand_futures_takes_a_few_round_trips(batch_emulator, start, monkeypatch, kind):
    from reef_azbatch.driver.link.channel import Channel

    with slow_link(0.05) as link:
        if kind == "Executor":
            pool, workers = Executor(2, settings=batch_emulator.settings.replace(**link)), 2
            manager = pool.manager
        else:
            pool, workers = Evaluator((manager := start(**link)).container()), 1
        with manager:
            wait([pool.submit(time.sleep, 0.3) for _ in range(workers)], PATIENCE)
            futures = [pool.submit(time.sleep, 0.3) for _ in range(1000)]
            futures[2].result(PATIENCE)
            questions, recall = [], Channel.recall
            monkeypatch.setattr(Channel, "recall", lambda *call: questions.append(call) or recall(*call))

            for future in futures:
                future.cancel()
                assert len(questions) <= 4 * workers

            assert sum(future.cancelled() for future in futures) > 980
            assert pool.submit(int, "7").result(PATIENCE) == 7


@pytest.mark.slow
def test_a_wait_for_nodes_is_told_under_default_logging(batch_emulator):
    batch_emulator.configure(allocation_delay=6)
    code = "from reef_azbatch import Executor\nwith Executor(1) as pool: pool.submit(int).result()"

    with script(code, batch_emulator.settings) as driver:
        assert "Waiting for 1 container" in driver.communicate(timeout=PATIENCE)[1]


def test_a_worker_is_replaced_in_its_container_after_max_tasks_per_child(batch_emulator):
    options = {"initializer": os.chdir, "initargs": ["/"], "settings": batch_emulator.settings}

    with Executor(1, max_tasks_per_child=2, **options) as pool:
        seen = list(pool.map(lambda _: (os.getpid(), os.getcwd()), range(5), timeout=PATIENCE))

    assert [seen.count(place) for place in seen] == [2, 2, 2, 2, 1]
    assert {folder for _, folder in seen} == {"/"}
    assert len(batch_emulator.tasks()) == 1
    with pytest.raises(ValueError, match="max_tasks_per_child"):
        Executor(max_tasks_per_child=0)


@pytest.mark.slow
def test_a_forked_child_is_refused_its_parents_executor_and_does_it_no_harm(batch_emulator):
    code = """
        import concurrent.futures, os, signal, sys, time
        from reef_azbatch import Executor, ReefError
        with Executor(1) as pool:
            pool.submit(int).result()
            future = pool.submit(time.sleep, 1)
            if (pid := os.fork()) == 0:
                signal.alarm(20)
                uses = [lambda: pool.submit(int), lambda: pool.map(int, [1]), future.result, future.cancel]
                for use in [*uses, lambda: concurrent.futures.wait([future]), Executor]:
                    try:
                        use()
                    except ReefError as error:
                        print("spawn" in str(error), flush=True)
                sys.exit()
            print(os.waitpid(pid, 0)[1], future.result(), pool.submit(int).result())
    """
    with script(code, batch_emulator.settings) as driver:
        assert driver.communicate(timeout=PATIENCE)[0].split() == [*["True"] * 6, "0", "None", "0"]

    until(lambda: job_states(batch_emulator) == ["completed"])


def test_an_interrupt_that_lands_just_before_a_blocking_call_is_not_lost(container):
    def miss_the_first():
        # Python notes a signal and acts on it later. This takes the first away, as a system call does
        # that begins in between.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        current_call().send("running")
        signal.sigwait([signal.SIGURG])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])
        time.sleep(600)

    def be_in_a_finalizer():
        class Slow:
            def __del__(self):
                current_call().send("running")
                time.sleep(600)

        Slow()
        time.sleep(600)

    with Evaluator(container) as evaluator:
        for function in (miss_the_first, be_in_a_finalizer):
            call = evaluator.submit(function)
            call.receive(PATIENCE)
            call.stop()
            assert isinstance(call.exception(PATIENCE), CallStopped)


@pytest.mark.slow
def test_messages_that_nobody_reads_do_not_fill_the_drivers_memory(batch_emulator):
    code = """
        import psutil
        from reef_azbatch import Executor, current_call
        def chatter(count):
            for n in range(count):
                current_call().send(bytes([n % 256]) * (1 << 20))
        with Executor(1) as pool:
            pool.submit(chatter, 10).result()
            before = psutil.Process().memory_info().rss
            (call := pool.submit(chatter, 400)).result()
            print((psutil.Process().memory_info().rss - before) >> 20)
            print(all(call.receive() == bytes([n % 256]) * (1 << 20) for n in range(400)))
    """
    with script(code, batch_emulator.settings) as driver:
        growth, whole = driver.communicate(timeout=PATIENCE)[0].split()

    assert (int(growth) < 100, whole) == (True, "True")
