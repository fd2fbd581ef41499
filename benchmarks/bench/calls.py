"""Measurements of calls."""

import asyncio
import contextlib
import heapq
import random
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import as_completed
from pathlib import Path

import psutil

from bench import work
from bench.contenders import CONTENDERS, WORKERS, Pool, gather_results, reef

Figures = dict[str, float]


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def warm(pool: Pool, workers: int = WORKERS) -> None:
    while len(set(pool.gather([pool.submit(work.pid_after, 0.3) for _ in range(2 * workers)]))) < workers:
        pass
    pool.gather([pool.submit(work.noop) for _ in range(200)])


def burst(pool: Pool, count: int) -> float:
    """Seconds for `count` single submits, and then all their results."""

    def run() -> None:
        assert pool.gather([pool.submit(work.noop) for _ in range(count)]) == [None] * count

    return timed(run)


def echo(pool: Pool, data: bytes) -> float:
    began = time.perf_counter()
    [returned] = pool.gather([pool.submit(work.echo, data)])
    seconds = time.perf_counter() - began
    assert returned == data
    return seconds


def overheads(name: str) -> Figures:
    """The contender's own package is first imported in here."""
    began = time.perf_counter()
    with CONTENDERS[name]() as pool:
        pool.gather([pool.submit(work.noop)])
        figures = {"cold start": time.perf_counter() - began}
        warm(pool)
        alone = pool.submit_alone or pool.submit
        trips = [timed(lambda: pool.gather([alone(work.noop)])) for _ in range(1000)]
        figures["round trip"] = statistics.median(trips) * 1e3
        figures["no-op rate"] = 10_000 / burst(pool, 10_000)
        if pool.gather is gather_results:
            watched = timed(lambda: list(as_completed([pool.submit(work.noop) for _ in range(10_000)])))
            figures["watched rate"] = 10_000 / watched
        data = random.randbytes(10**8)
        figures["100 MB"] = statistics.median(echo(pool, data) for _ in range(3))
        if name in ("reef", "Ray tasks", "Dask"):  # The others do not retry.
            [killed_at] = pool.gather([pool.submit(work.die_once, str(Path("killed").absolute()))])
            figures["recovery"] = time.time() - killed_at
    return figures


def _over_greedy(pool: Pool, lengths: list[float]) -> float:
    """Per cent over list scheduling with no overhead, of the same calls as long as they really took."""
    began = time.perf_counter()
    took = pool.gather([pool.submit(work.nap, length) for length in lengths])
    elapsed = time.perf_counter() - began
    free_at = [0.0] * WORKERS
    for seconds in took:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return 100 * (elapsed / max(free_at) - 1)


def mixed(name: str) -> Figures:
    lengths = [0.001] * 3000 + [1.0] * 5
    random.Random(1).shuffle(lengths)
    with CONTENDERS[name]() as pool:
        warm(pool)
        return {"mixed": _over_greedy(pool, lengths)}


def wide(_: str) -> Figures:
    with reef(32) as pool:
        warm(pool, 32)
        seconds = timed(lambda: pool.gather([pool.submit(work.nap, 1.0) for _ in range(320)]))
        return {"wide": 100 * (seconds / 10 - 1)}


def many_calls(_: str) -> Figures:
    with reef() as pool:
        warm(pool)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        times, resident = [], []
        for _ in range(100):
            times.append(burst(pool, 10_000))
            resident.append(sum(member.memory_info().rss for member in family) / 1e6)
        # Last, since the memory that it frees would hide a leak.
        long = statistics.mean(burst(pool, 100_000) for _ in range(3))
    # Means, since only some of the short bursts meet a full garbage collection.
    return {"calls x10": long / statistics.mean(times), "memory growth": resident[-1] - resident[9]}


@contextlib.contextmanager
def _delayed_link(round_trip: float) -> Iterator[dict[str, str]]:
    """Settings that put a proxy, which holds each direction back, between the shims and the driver."""

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                loop.call_later(round_trip / 2, writer.write, data)
        loop.call_later(round_trip / 2, writer.close)

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", driver_port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        driver_port = probe.getsockname()[1]
    loop = asyncio.new_event_loop()
    proxy = loop.run_until_complete(asyncio.start_server(join, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    port = proxy.sockets[0].getsockname()[1]
    yield {"bind_address": f"127.0.0.1:{driver_port}", "advertise_address": f"127.0.0.1:{port}"}


def distant(_: str) -> Figures:
    with _delayed_link(0.02) as settings, reef(**settings) as pool:
        warm(pool)
        trips = [timed(lambda: pool.gather([pool.submit(work.noop)])) for _ in range(20)]
        return {"distant trip": statistics.median(trips) * 1e3, "distant rate": 20_000 / burst(pool, 20_000)}
