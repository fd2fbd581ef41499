"""The child's side of `EmulatorProcess`."""

import asyncio
import contextlib
import json
import os
import traceback
from dataclasses import asdict

from reef_azbatch.emulator.launcher import READY
from reef_azbatch.emulator.server import running, stop_on_signals

_PARENT_CHECK_SECONDS = 0.2


def main(encoded_options: str) -> None:
    options = json.loads(encoded_options)
    os.dup2(stderr := options.pop("stderr"), 2)
    os.close(stderr)
    try:
        asyncio.run(_serve_parent(**options))
    except Exception:
        _tell_parent(traceback.format_exc())
        os._exit(1)
    os._exit(0)  # All is tidy, and the parent is waiting: skip the interpreter's slow teardown.


async def _serve_parent(
    parent: int, keep_container: str | None, proxy_links: bool, tls: bool, eager: bool
) -> None:
    stop = stop_on_signals()
    # The parent never writes, so a readable pipe is a closed one.
    asyncio.get_running_loop().add_reader(0, stop.set)
    emulator = running(port=0, proxy_links=proxy_links, keep_container=keep_container, tls=tls, eager=eager)
    async with emulator as (account, root):
        _tell_parent(READY + json.dumps({"account": asdict(account), "root": str(root)}))
        # The pipe outlives a parent whose forked children still hold it.
        while os.getppid() == parent and not stop.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(stop.wait(), _PARENT_CHECK_SECONDS)


def _tell_parent(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"\n{text}\n".encode())
