"""Dask tasks see what they would see locally, and nothing restarts or waits without bound or in silence."""

import contextlib
import importlib
import os
import pickle
import random
import sys
import time

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import psutil
import pytest
from distributed import Client, KilledWorker, get_worker
from driving import PATIENCE, until

from reef_azbatch import AllocationTimeout
from reef_azbatch.integrations.dask import BatchCluster
from reef_azbatch.testing import BatchEmulator

slow = pytest.mark.slow


@contextlib.contextmanager
def opened(settings, workers, **options):
    cluster = BatchCluster(workers, settings=settings, dashboard_address=None, **options)
    with cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    emulator = BatchEmulator(tmp_path_factory.mktemp("results"))
    with contextlib.closing(emulator), opened(emulator.settings, 1, cores=2) as client:
        client.wait_for_workers(1, PATIENCE)
        yield client


@pytest.fixture
def absent(tmp_path, monkeypatch):
    """A module that only the driver has."""
    (tmp_path / "only_here.py").write_text("def same(value):\n    return value\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("only_here")
    del sys.modules["only_here"]


def warnings(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


def test_tasks_draw_from_the_workers_own_generators(client):
    draw, rand = random.random, np.random.rand
    own = random.Random(1)

    assert len(set(client.gather(client.map(lambda _: draw(), range(20))))) == 20
    assert len(set(client.gather([client.submit(rand, pure=False) for _ in range(20)]))) == 20
    assert len(set(da.zeros(20, chunks=1).map_blocks(lambda block: block + rand()).compute())) == 20
    assert client.submit(lambda: (own.random(), draw())).result()[0] == own.random()
    assert pickle.loads(pickle.dumps(draw)).__self__ is not draw.__self__


def test_a_task_gets_an_array_as_it_was_at_submit(client):
    weights = np.zeros((300, 300), order="F")
    futures = []
    for _ in range(20):
        futures.append(client.submit(lambda: weights[-1, 0], pure=False))
        weights[-1, 0] += 1

    assert client.gather(futures) == list(range(20))


def test_an_exception_comes_back_as_it_was_raised(client):
    class TooBig(Exception):
        def __init__(self, value, limit):
            super().__init__(f"{value} is over {limit}")
            self.limit = limit

    def fail():
        raise TooBig(3, 2)

    with pytest.raises(TooBig, match=r"^3 is over 2$") as caught:
        client.submit(fail).result(PATIENCE)
    assert caught.value.limit == 2


def test_what_workers_print_is_not_kept(client):
    def kept():
        folder = f"/proc/{os.getpid()}/fd"
        sizes = []
        for name in os.listdir(folder):
            with contextlib.suppress(OSError):
                sizes.append(os.stat(f"{folder}/{name}").st_size)
        return sum(sizes)

    if not psutil.LINUX:
        pytest.skip("needs /proc")
    before = kept()
    client.submit(lambda: print("x" * 20_000_000)).result(PATIENCE)

    assert kept() - before < 1_000_000


@pytest.mark.parametrize("how", ["submit", "map", "bag", "delayed"])
def test_a_module_that_the_worker_lacks_is_named_and_other_work_goes_on(client, absent, how):
    held = client.scatter(f"irreplaceable {how}")
    future = {
        "submit": lambda: client.submit(absent.same, 1),
        "map": lambda: client.map(absent.same, range(3))[1],
        "bag": lambda: client.compute(db.range(4, npartitions=2).map(absent.same).sum()),
        "delayed": lambda: client.compute(dask.delayed(abs)(dask.delayed(absent.same)(1))),
    }[how]()

    with pytest.raises(ModuleNotFoundError, match=r"'only_here'.*`modules`.*`requirements`"):
        future.result(PATIENCE / 3)
    assert client.submit(str.upper, held).result(PATIENCE) == f"IRREPLACEABLE {how.upper()}"


def test_any_task_that_the_worker_cannot_unpickle_fails_alone(client):
    def rebuild(pid):
        if os.getpid() != pid:
            sys.exit("wrong version")
        return Fussy()

    class Fussy:
        def __reduce__(self):
            return rebuild, (os.getpid(),)

    worker = client.run(os.getpid)

    with pytest.raises(pickle.UnpicklingError, match="wrong version"):
        client.submit(id, Fussy(), pure=False).result(PATIENCE / 3)
    assert client.run(os.getpid) == worker


@slow
def test_a_task_that_keeps_closing_its_worker_fails(batch_emulator, caplog):
    def close_worker():
        get_worker().loop.add_callback(get_worker().batched_stream.abort)
        time.sleep(3600)

    with opened(batch_emulator.settings, 1, scheduler_options={"allowed_failures": 1}) as client:
        with pytest.raises(KilledWorker):
            client.submit(close_worker).result(PATIENCE * 1.5)
        assert client.submit(abs, -1).result(PATIENCE) == 1

    assert "lost its scheduler" in warnings(caplog)


@slow
def test_a_task_that_breaks_each_node_fails(batch_emulator, tmp_path):
    def occupy():
        (tmp_path / f"{get_worker().name}@{os.environ['AZ_BATCH_NODE_ID']}").touch()
        time.sleep(3600)

    seen = set()
    with opened(batch_emulator.settings, 1, scheduler_options={"allowed_failures": 1}) as client:
        future = client.submit(occupy)
        for _ in range(2):
            [mark] = until(lambda: set(tmp_path.glob("*@*")) - seen)
            seen.add(mark)
            batch_emulator.remove_node(mark.name.partition("@")[2])

        with pytest.raises(KilledWorker):
            future.result(PATIENCE / 2)


@slow
def test_a_wait_for_nodes_is_explained(batch_emulator, caplog):
    batch_emulator.configure(allocation_delay=600)
    with opened(batch_emulator.settings, 2):
        until(lambda: "Waiting for 2 containers. Nodes are starting" in warnings(caplog))


@slow
def test_a_wait_for_more_workers_than_can_come_ends_at_the_deadline(batch_emulator):
    with opened(batch_emulator.settings.replace(max_nodes=1), 2, cores=4, timeout=12) as client:
        client.wait_for_workers(1, PATIENCE)

        with pytest.raises(AllocationTimeout):
            client.wait_for_workers(2)
        assert client.submit(abs, -1).result(PATIENCE) == 1


@slow
def test_workers_that_have_all_paused_are_explained(batch_emulator, caplog):
    with opened(batch_emulator.settings, 1, worker_options={"memory_limit": "10MB"}):
        until(lambda: "near its memory limit" in warnings(caplog))


@slow
@pytest.mark.parametrize(("env", "threads"), [({}, 1), ({"OMP_NUM_THREADS": "2"}, 2)])
def test_each_thread_gets_its_share_of_blas_threads_unless_the_user_says_otherwise(
    batch_emulator, env, threads
):
    def count():
        import threadpoolctl

        np.ones(1)
        return threadpoolctl.threadpool_info()[0]["num_threads"]

    with opened(batch_emulator.settings, 1, cores=2, env=env) as client:
        assert client.submit(count).result(PATIENCE) == min(threads, os.cpu_count())
