"""Batch counts slots, not devices, so the containers on a node share out its GPUs by file locks."""

import os
import random
import time
from dataclasses import dataclass

from reef_azbatch.node.config import Config, Misconfigured
from reef_azbatch.node.system import locks

# Batch frees a slot a little before the last container's processes are all dead.
LONGEST_WAIT_SECONDS = 30.0


@dataclass(frozen=True)
class GpuClaim:
    devices: list[int]
    locks: list[int]


def claim_gpus(config: Config) -> GpuClaim:
    """Take all the devices that the container needs, or none. They are held until the locks close."""
    if config.gpus > config.node_gpus:
        raise Misconfigured(
            f"The container needs {config.gpus} GPUs, but node {config.node_id} has {config.node_gpus}. "
            "Request fewer, or use a pool with larger nodes."
        )
    timeout = min(LONGEST_WAIT_SECONDS, config.connect_timeout)
    deadline = time.monotonic() + timeout
    while True:
        claim = _take_free_devices(config)
        if len(claim.devices) == config.gpus:
            return claim
        for lock in claim.locks:
            os.close(lock)
        if time.monotonic() > deadline:
            raise Misconfigured(
                f"The container needs {config.gpus} of the {config.node_gpus} GPUs on node {config.node_id}, "
                f"but after {timeout:g} s only {len(claim.devices)} were free. "
                "Check that all jobs on this pool agree on the size of its nodes."
            )
        # At random, so that two shims do not keep taking half each.
        time.sleep(random.uniform(0.02, 0.2))


def _take_free_devices(config: Config) -> GpuClaim:
    claim = GpuClaim([], [])
    for device in range(config.node_gpus):
        if len(claim.devices) == config.gpus:
            break
        lock = locks.try_lock_file(config.shared_folder / f"reef-azbatch-gpu-{device}.lock")
        if lock is not None:
            claim.devices.append(device)
            claim.locks.append(lock)
    return claim
