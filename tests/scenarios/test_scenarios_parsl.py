"""Parsl's apps lose no work or output, and nothing waits or starts again without bound or in silence."""

import contextlib
import importlib
import os
import random
import sys
from pathlib import Path
from types import FunctionType

import numpy as np
import parsl
import pytest
from driving import PATIENCE, until
from parsl import File
from parsl.app.errors import BashExitFailure
from parsl.executors import HighThroughputExecutor
from parsl.executors.errors import BadStateException
from parsl.executors.high_throughput.errors import ManagerLost
from parsl.jobs.errors import TooManyJobFailuresError
from parsl.jobs.states import JobState
from parsl.serialize.errors import DeserializationError

from reef_azbatch import ReefError
from reef_azbatch.integrations.parsl import BatchExecutor, BatchProvider
from reef_azbatch.testing import BatchEmulator

slow = pytest.mark.slow
SOON = PATIENCE / 3


def config(executor, folder="runinfo"):
    options = {"strategy_period": 0.1, "initialize_logging": False, "usage_tracking": 0}
    return parsl.Config([executor], run_dir=str(folder), **options)


@contextlib.contextmanager
def loaded(executor, folder="runinfo"):
    kernel = parsl.DataFlowKernel(config(executor, folder))
    try:
        yield kernel
    finally:
        kernel.cleanup()


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parsl")
    with contextlib.closing(BatchEmulator(folder)) as emulator:
        provider = BatchProvider(emulator.settings, cores=2)
        with loaded(BatchExecutor(provider), folder / "runinfo") as kernel:
            assert app(kernel, lambda: 1)().result(PATIENCE) == 1
            yield kernel


def app(kernel, function, kind=parsl.python_app):
    """As if it were a script's, since workers cannot import this module."""
    script = vars(sys.modules["__main__"])
    return kind(
        FunctionType(function.__code__, script, None, function.__defaults__, function.__closure__), kernel
    )


def occupy(folder):
    import os
    import time

    open(f"{folder}/{os.environ['REEF_CONTAINER_ID']}@{os.environ['AZ_BATCH_NODE_ID']}", "w").close()
    while not os.path.exists(f"{folder}/go"):
        time.sleep(0.05)
    return "done"


def nodes_occupied(folder):
    seen = set()
    while True:
        [mark] = until(lambda: set(folder.glob("*@*")) - seen)
        seen.add(mark)
        yield mark.name.partition("@")[2]


def warnings(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


def test_apps_draw_from_the_workers_own_generators(kernel):
    call = app(kernel, lambda draw=random.random: draw())

    for arguments in [(), (random.random,), (np.random.rand,)]:
        futures = [call(*arguments) for _ in range(20)]
        assert len({future.result(PATIENCE) for future in futures}) == 20


def test_an_app_sees_what_its_closure_holds_at_each_launch(kernel):
    options, weights, scale = {"k": 0}, np.zeros(3), 0
    plain, array = app(kernel, lambda: (options["k"], scale)), app(kernel, lambda: weights[0])

    for number, scale in enumerate([1, True, 1.0, 0.0, -0.0]):
        options["k"] = weights[0] = number // 2
        assert repr(plain().result(PATIENCE)) == repr((number // 2, scale))
        assert array().result(PATIENCE) == number // 2


def test_a_module_that_the_worker_lacks_is_named_with_the_setting(kernel, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def same(value):\n    return value\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("only_here")
    try:
        with pytest.raises(ModuleNotFoundError, match=r"'only_here'.*`modules`.*`requirements`"):
            app(kernel, lambda function: function(1))(module.same).result(PATIENCE)
    finally:
        del sys.modules["only_here"]


def test_a_bash_apps_streams_come_back_however_it_ends(kernel):
    def say(word, code=0, stdout=None, stderr=None):
        return f"echo {word}; echo trouble >&2; exit {code}"

    say = app(kernel, say, parsl.bash_app)

    for future in [say(word, stdout="logs/all.txt") for word in "abcd"]:
        future.result(PATIENCE)
    failed = say("e", code=3, stdout=("logs/last.txt", "w"), stderr=parsl.AUTO_LOGNAME)
    with pytest.raises(BashExitFailure):
        failed.result(PATIENCE)
    say("f", stdout=os.path.abspath("both.txt"), stderr=os.path.abspath("both.txt")).result(PATIENCE)
    say("g", stdout=os.devnull).result(PATIENCE)

    assert sorted(Path("logs/all.txt").read_text().split()) == list("abcd")
    assert Path("logs/last.txt").read_text() == "e\n"
    assert Path(failed.stderr).read_text().endswith("\ntrouble\n")
    assert Path("both.txt").read_text().endswith("<--\nf\ntrouble\n")


def test_outputs_come_back_and_reach_later_apps(kernel):
    make = app(kernel, lambda line, outputs=(): line, parsl.bash_app)
    read = app(kernel, lambda inputs=(): f"cat {inputs[0]}/deep/a {inputs[1]}", parsl.bash_app)

    made = make("mkdir -p tree/deep; echo a >tree/deep/a; echo b >b", outputs=[File("tree"), File("b")])
    made.result(PATIENCE)
    make("rm -r tree b").result(PATIENCE)  # As in another container.

    assert (Path("tree/deep/a").read_text(), Path("b").read_text()) == ("a\n", "b\n")
    assert read(inputs=made.outputs).result(PATIENCE) == 0
    with pytest.raises(ReefError, match=r"huge.*128 MiB.*Blob"):
        make("truncate -s 200M huge", outputs=[File("huge")]).result(PATIENCE)


def test_an_exception_comes_back_as_it_was_raised(kernel, monkeypatch):
    script = vars(sys.modules["__main__"])
    monkeypatch.setitem(script, "TooBig", None)
    exec(
        "class TooBig(Exception):\n"
        "    def __init__(self, value, limit):\n"
        "        super().__init__(f'{value} is over {limit}')\n"
        "        self.limit = limit\n",
        script,
    )

    def fail(kind):
        raise kind(3, 2)

    with pytest.raises(script["TooBig"], match=r"^3 is over 2$") as caught:
        app(kernel, fail)(script["TooBig"]).result(SOON)
    assert caught.value.limit == 2


def test_a_result_that_the_driver_cannot_load_fails_alone(kernel):
    def make():
        class Fussy:
            def __reduce__(self):
                return int, ("no number",)

        return Fussy()

    with pytest.raises(DeserializationError, match="no number"):
        app(kernel, make)().result(SOON)
    assert app(kernel, lambda: 1)().result(PATIENCE) == 1


@slow
def test_evictions_cost_no_retry(batch_emulator, tmp_path):
    with loaded(BatchExecutor(BatchProvider(batch_emulator.settings))) as kernel:
        future, nodes = app(kernel, occupy)(str(tmp_path)), nodes_occupied(tmp_path)
        for _ in range(4):
            batch_emulator.preempt(next(nodes), restore_after=0.5)
            until(lambda: future.done() or len(batch_emulator.tasks()) > len(list(tmp_path.glob("*@*"))))
            assert not future.done(), future.exception()
        (tmp_path / "go").touch()

        assert future.result(PATIENCE) == "done"


@slow
def test_an_app_that_breaks_each_node_fails_after_a_few(batch_emulator, tmp_path):
    with loaded(BatchExecutor(BatchProvider(batch_emulator.settings))) as kernel:
        future, nodes = app(kernel, occupy)(str(tmp_path)), nodes_occupied(tmp_path)
        for _ in range(4):
            batch_emulator.remove_node(next(nodes))

        with pytest.raises(ManagerLost):
            future.result(PATIENCE)


@slow
def test_a_node_whose_eviction_is_called_off_gets_tasks_again(batch_emulator, monkeypatch):
    monkeypatch.setattr("reef_azbatch.integrations.parsl_provider.EVICTION_MARGIN_SECONDS", 2, raising=False)
    executor = BatchExecutor(BatchProvider(batch_emulator.settings))
    with loaded(executor) as kernel:
        node = app(kernel, lambda: __import__("os").environ["AZ_BATCH_NODE_ID"])
        batch_emulator.announce_eviction(first := node().result(PATIENCE), 4)
        until(lambda: [pool["active"] for pool in executor.connected_managers()] == [False])

        assert node().result(SOON) == first


@slow
def test_a_wait_for_nodes_is_explained(batch_emulator, caplog):
    batch_emulator.configure(allocation_delay=600)
    with loaded(BatchExecutor(BatchProvider(batch_emulator.settings))):
        until(lambda: "Waiting for 1 container. Nodes are starting" in warnings(caplog))


@slow
def test_blocks_that_find_no_room_do_not_fail_the_one_that_runs(batch_emulator, caplog, tmp_path):
    settings = batch_emulator.settings.replace(max_nodes=1, allocation_timeout=12)
    provider = BatchProvider(settings, cores=4, init_blocks=4, min_blocks=4, max_blocks=4)
    with loaded(BatchExecutor(provider, max_workers_per_node=1)) as kernel:
        future = app(kernel, occupy)(str(tmp_path))
        until(lambda: future.done() or len(batch_emulator.tasks()) >= 10)
        (tmp_path / "go").touch()

        assert future.result(PATIENCE) == "done"


@slow
def test_parsls_own_executor_gives_up_on_failing_blocks_after_one_has_ended_well(
    batch_emulator, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    init = f"test ! -e {tmp_path}/broken || {{ echo no licence >&2; exit 7; }}"
    provider = BatchProvider(batch_emulator.settings, init_blocks=0, worker_init=init, max_failures=1)
    executor = HighThroughputExecutor(provider=provider, address=provider.address)
    kernel = parsl.load(config(executor))
    try:
        assert app(kernel, lambda: 1)().result(PATIENCE) == 1
        (tmp_path / "broken").touch()
        provider.cancel(blocks := list(executor.job_ids_to_block))
        until(lambda: not batch_emulator.processes())
        assert provider.status(blocks)[0].state is JobState.CANCELLED
        executor._hold_block("0")

        with pytest.raises((BadStateException, TooManyJobFailuresError), match="no licence"):
            app(kernel, lambda: 1)().result(PATIENCE / 2)
    finally:
        kernel.cleanup()
        parsl.clear()

    assert "exited with code 7" in warnings(caplog)
