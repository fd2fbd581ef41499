# mypy: allow-untyped-calls
"""The program that is a Dask worker in a container. It has no nanny: the shim and the driver do that job."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import dask.config
from distributed import Security, Worker

from reef_azbatch.integrations.dask.pickling import patched_pickling

# The worker was told to close, or lost its scheduler. Not 0, which a task that ends the process may give.
CLOSED = 75


class _Worker(Worker):
    failed = False  # Dask closes in the same orderly way after an error of its own.

    async def handle_stream(self, *args: Any, **options: Any) -> None:
        try:
            await super().handle_stream(*args, **options)
        except Exception as error:
            self.failed |= not isinstance(error, OSError)
            raise

    def log_event(self, topic: Any, msg: Any) -> None:
        self.failed |= topic == "worker-fail-hard"
        super().log_event(topic, msg)

    async def close(self, *args: Any, **options: Any) -> Any:
        options["executor_wait"] = False  # Nobody can receive the results of tasks that are still running.
        return await super().close(*args, **options)


async def _work(spec: dict[str, Any]) -> None:
    dask.config.update(dask.config.config, spec["config"])
    defaults = {
        "nthreads": int(os.environ["REEF_CORES"]),
        "memory_limit": int(os.environ["REEF_MEMORY"]),
        "local_directory": tempfile.gettempdir(),
        "dashboard_address": "127.0.0.1:0",
    }
    worker = await _Worker(security=Security(**spec["security"]), **defaults | spec["options"])
    await worker.finished()
    sys.stdout.flush()
    os._exit(1 if worker.failed else CLOSED)  # Python would wait for those tasks' threads.


if __name__ == "__main__":
    with patched_pickling():  # For tasks that submit tasks.
        asyncio.run(_work(json.loads(Path(os.environ["REEF_CONFIG"]).read_bytes())))
