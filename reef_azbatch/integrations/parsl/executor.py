"""Runs Parsl's apps on Batch: a provider, and a `HighThroughputExecutor` that is set up for it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

try:
    from parsl.executors import HighThroughputExecutor
    from parsl.executors.high_throughput.errors import ManagerLost
    from parsl.executors.high_throughput.executor import DEFAULT_LAUNCH_CMD, HTEXFuture
    from parsl.serialize.errors import SerializationError
    from parsl.serialize.facade import pack_buffers
except ImportError as error:
    raise ImportError("The Parsl provider needs Parsl. Install 'reef-azbatch[parsl]'.") from error

from reef_azbatch import BadInput, Cause
from reef_azbatch.integrations.parsl import files as parsl_files
from reef_azbatch.integrations.parsl import interchange as parsl_interchange
from reef_azbatch.integrations.parsl import tasks as parsl_tasks
from reef_azbatch.integrations.parsl.provider import BatchProvider, give_up_on_failing_blocks

__all__ = ["BatchExecutor", "BatchProvider"]

# A task may be what breaks its node, so only this many such losses are free. Evictions always are.
FREE_NODE_LOSSES = 3


class BatchExecutor(HighThroughputExecutor):
    """Listens where containers can reach it, runs evicted tasks again, and brings back apps' files.

    Args:
        provider: By default `BatchProvider()`.
        options: Those of `HighThroughputExecutor`, but for `address`.
    """

    def __init__(
        self, provider: BatchProvider | None = None, *, label: str = "azbatch", **options: Any
    ) -> None:
        if not isinstance(provider, BatchProvider | None):
            raise BadInput(f"provider must be a BatchProvider, not {provider!r}.")
        if "address" in options:
            raise BadInput(
                "BatchExecutor takes its address from the job's route. Leave address out, and use the "
                "settings bind_address and advertise_address if you need to choose."
            )
        self._batch = provider or BatchProvider()
        self._sending = threading.Lock()
        self._files = parsl_files.DriverFiles()
        quoted = DEFAULT_LAUNCH_CMD
        for path in ("{cert_dir}", "{logdir}", "{logconf}"):  # Any of them may have a space in it.
            quoted = quoted.replace(path, f'"{path}"')
        defaults: dict[str, Any] = {
            "launch_cmd": quoted,
            "interchange_launch_cmd": [sys.executable, "-m", parsl_interchange.__name__],
            "block_error_handler": give_up_on_failing_blocks,
        }
        # Without an address Parsl asks public hosts for one. The real one is known once there is a job.
        super().__init__(label=label, provider=self._batch, address="127.0.0.1", **defaults | options)
        if self.workers_per_node < 1:
            raise BadInput(
                "No worker would fit in a container. Lower cores_per_worker or mem_per_worker, or raise "
                "the provider's cores or memory."
            )

    def start(self) -> None:
        try:
            self.address = self._batch.address
            self.all_addresses = {self.address}
            self._batch.notices = Path(self.logdir, parsl_interchange.NOTICES).resolve()
            self._batch.notices.mkdir(parents=True, exist_ok=True)
            super().start()  # type: ignore[no-untyped-call]
        except BaseException:
            self._batch.close()
            raise

    def shutdown(self, timeout: float = 10.0) -> None:
        try:
            self._batch.close()
        finally:
            super().shutdown(timeout)

    def submit(
        self, func: Callable[..., Any], resource_specification: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HTEXFuture:
        self.validate_resource_spec(resource_specification)
        try:
            parts = [parsl_tasks.dump_function(func), parsl_tasks.dump(args), parsl_tasks.dump(kwargs)]
        except TypeError as error:
            raise SerializationError(func.__name__) from error
        outputs = parsl_files.relative_paths(kwargs.get("outputs", ()))
        is_bash = b"remote_side_bash_executor" in parts[0]  # Under however many wrappers.
        streams = list(parsl_files.wanted_streams(kwargs, self.run_dir)) if is_bash else []
        inputs = self._files.read(args, kwargs, outputs)
        context: dict[str, Any] = {
            "task_executor": {"f": f"{parsl_tasks.__name__}.run", "a": (inputs, outputs, streams)}
        }
        if resource_specification:
            context["resource_spec"] = resource_specification
        send = partial(self.submit_payload, context, pack_buffers(parts))
        attempt = send()
        future = HTEXFuture(attempt.parsl_executor_task_id)
        self._follow(attempt, future, send, Path.cwd(), FREE_NODE_LOSSES)
        return future

    def submit_payload(self, context: dict[str, Any], buffer: bytes) -> HTEXFuture:
        with self._sending:  # Lost tasks are sent again from the thread that receives results.
            return super().submit_payload(context, buffer)

    def _follow(
        self,
        attempt: Future[Any],
        future: Future[Any],
        send: Callable[[], Future[Any]],
        folder: Path,
        free_losses: int,
    ) -> None:
        def settle(attempt: Future[Any]) -> None:
            error = attempt.exception()
            cause = self._batch.loss_of(error.manager_id.decode()) if isinstance(error, ManagerLost) else None
            try:
                if cause is Cause.PREEMPTED or (cause and cause.by_platform and free_losses):
                    self._follow(send(), future, send, folder, free_losses - (cause is not Cause.PREEMPTED))
                    return
                data, files = attempt.result()
                self._files.deliver(folder, files)
                result = parsl_tasks.load_result(data)
            except Exception as failure:
                future.set_exception(failure)
            else:
                future.set_result(result)

        attempt.add_done_callback(settle)
