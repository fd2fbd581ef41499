# mypy: allow-untyped-calls
"""Dask's scheduler, taught to dial workers through a gateway and to tell an eviction from a crash.

Dask counts a worker's death against its tasks as soon as the connection closes, which is before anyone knows
why. Taking the count back later is too late: a node's four workers go together, and a task that is handed
from one to the next has failed by then. So here a death is counted only once it is known to be a crash.
"""

import pickle
from collections.abc import Callable
from typing import Any, Literal

from dask.typing import Key
from distributed import Scheduler
from distributed.comm.addressing import get_address_host_port, parse_address, unparse_host_port
from distributed.comm.core import Comm, CommClosedError
from distributed.core import ConnectionPool
from distributed.metrics import time
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import TaskState, WorkerState

from reef_azbatch import JobEnded, Network, Reached, ReefError
from reef_azbatch.integrations.dask.pickling import GuardedTask


class _GatewayConnections(ConnectionPool):
    """Workers keep the addresses at which they reach each other. Only the scheduler's calls are diverted."""

    def __init__(self, network: Network, scheduler: Scheduler) -> None:
        usual = scheduler.rpc
        super().__init__(
            limit=usual.limit,
            deserialize=usual.deserialize,
            serializers=usual.serializers,
            deserializers=usual.deserializers,
            connection_args=usual.connection_args,
            timeout=usual.timeout,
            server=scheduler,
        )
        self._network = network
        self._workers = scheduler.workers
        self._reached: dict[str, Reached] = {}

    async def connect(self, addr: str, timeout: float | None = None) -> Comm:
        if addr not in self._workers:
            raise CommClosedError(f"Worker {addr} has left.")
        if addr not in self._reached:
            try:
                self._reached[addr] = self._network.reach(*get_address_host_port(addr))
            except JobEnded as error:
                raise CommClosedError(str(error)) from None
        return await super().connect(self._diverted(addr), timeout)

    def reuse(self, addr: str, comm: Comm) -> None:
        super().reuse(self._diverted(addr), comm)

    def remove(self, addr: str, **options: Any) -> None:
        super().remove(self._diverted(addr), **options)
        if reached := self._reached.pop(addr, None):
            reached.close()

    def _diverted(self, addr: str) -> str:
        reached = self._reached.get(addr)
        return f"{parse_address(addr)[0]}://{unparse_host_port(*reached)}" if reached else addr


class BatchScheduler(Scheduler):
    def __init__(self, network: Network, **options: Any) -> None:
        super().__init__(**options)
        self.rpc = _GatewayConnections(network, self)
        # By name, the workers whose end will be told to `settle`. Each has a function for when the scheduler
        # itself sends the worker away, which is told whether that was a retirement.
        self.supervised: dict[str, Callable[[bool], None]] = {}
        # What busy workers were running when they went, less what has been counted already.
        self._suspects: dict[str, list[TaskState]] = {}
        self.once_joined: set[str] = set()  # Among the workers that have left.

    def _task_to_msg(self, ts: TaskState) -> dict[str, Any]:
        return super()._task_to_msg(ts) | {"run_spec": ToPickle(GuardedTask(ts.key, ts.run_spec))}

    def worker_named(self, name: str) -> WorkerState | None:
        return self.workers.get(self.aliases.get(name, ""))

    async def remove_worker(
        self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True
    ) -> Literal["OK", "already-removed"]:
        worker = self.workers.get(self.coerce_address(address))
        if worker and (name := str(worker.name)) in self.supervised:
            self.once_joined.add(name)
            if expected or not self.stream_comms[worker.address].closed():
                self.supervised[name](expected)
            elif worker.processing:
                # A task that has used up its crashes is left to Dask, which fails it.
                expected = all(task.suspicious < self.allowed_failures for task in worker.processing)
                self._suspects[name] = list(worker.processing) if expected else []
        return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)

    async def settle(self, name: str, *, crashed: bool, counted: set[Key] | None = None) -> bool:
        """Note that this worker has ended, and how. Returns whether it had tasks.

        Workers that went together share a set `counted`, so that the crash counts once against each task.
        """
        counted = set() if counted is None else counted
        if worker := self.worker_named(name):  # A node that vanishes closes no connections.
            self.stream_comms[worker.address].abort()
            await self.remove_worker(worker.address, stimulus_id=f"container-ended-{time()}")
        self.supervised.pop(name, None)
        suspects = self._suspects.pop(name, None)
        for task in suspects if suspects and crashed else ():
            if task.key not in counted:
                counted.add(task.key)
                task.suspicious += 1
                task.prefix.suspicious += 1
        return suspects is not None

    def fail_waiting(self, error: Exception) -> None:
        """Fail the tasks that wait for a worker, as Dask's `no-workers-timeout` would."""
        stimulus_id = f"no-workers-will-come-{time()}"
        try:
            pickle.loads(exception := pickle.dumps(error))
        except Exception:
            exception = pickle.dumps(ReefError(str(error)))
        for task in [*self.unrunnable, *self.queued]:
            if task.state in ("no-worker", "queued"):  # An earlier one's failure may have released it.
                following = self.transition(
                    task.key, "erred", exception=exception, cause=task.key, stimulus_id=stimulus_id
                )
                self.transitions(following, stimulus_id=stimulus_id)
