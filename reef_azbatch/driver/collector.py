"""Brings a process's declared outputs from storage to the results folder."""

import asyncio
import logging
import os
import secrets
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import IO

from reef_azbatch.cloud.blobs import Blob, Blobs, output_blob
from reef_azbatch.cloud.jobs import JobIdentity
from reef_azbatch.core.events import Exited
from reef_azbatch.driver.background import first_of
from reef_azbatch.driver.folder_contents import FORMAT_FILE as FORMAT_FILE
from reef_azbatch.driver.process import Process
from reef_azbatch.errors import ServiceError
from reef_azbatch.protocol import archive
from reef_azbatch.protocol import shim_pb2 as wire
from reef_azbatch.settings import Settings

log = logging.getLogger(__name__)

PARALLEL_DOWNLOADS = 8
# The version of a job's results folder, which holds one folder of plain files for each process.
FORMAT_VERSION = "1"


def outputs_of(process: Process, job_id: str) -> Blob:
    return output_blob(job_id, process.id, process._spec.output_folder)


class Collector:
    def __init__(self, blobs: Blobs, identity: JobIdentity, settings: Settings) -> None:
        self._blobs = blobs
        self._job_id = identity.id
        self._folder = settings.results_dir / identity.id
        self._patience = settings.service_timeout
        # A submitted driver's disk goes with its node, so its outputs stay in storage, to be fetched.
        self._on_a_node = settings.in_job is not None
        self._stored: dict[str, tuple[int, str]] = {}
        self._turns = asyncio.Semaphore(PARALLEL_DOWNLOADS)
        self._given_up = asyncio.get_running_loop().create_future()

    def expect(self, process_id: str, stored: wire.StoredOutputs) -> None:
        self._stored[process_id] = stored.size, stored.sha256

    async def collect(self, exited: Exited) -> Exited:
        """The same event, with the folder or with what went wrong. The blob goes only after success."""
        if (stored := self._stored.pop(exited.process.id, None)) is None:
            return exited
        blob = outputs_of(exited.process, self._job_id)
        folder = self._folder / (exited.process._spec.output_folder or exited.process.id)
        spare = folder.with_name(f"{folder.name}.{exited.process.id}")
        fetching = asyncio.create_task(self._fetch(blob, *stored, folder, spare))
        await first_of(fetching, self._given_up)
        try:
            if fetching.cancel():
                raise ServiceError("the driver was told to stop waiting")
            folder = fetching.result()
        except (ServiceError, OSError, archive.UnsafeArchive) as error:
            why = str(error).rstrip(".")
            message = (
                f"The outputs were not collected ({why}). They remain in storage, as the tar file {blob}."
            )
            log.warning("Process %s: %s", exited.process.id, message)
            return replace(exited, output_errors=(*exited.output_errors, message))
        if not self._on_a_node:
            await self._blobs.discard(blob, patience=self._patience)
        return replace(exited, outputs=folder)

    def give_up(self) -> None:
        """Leave in storage whatever has not been collected."""
        if not self._given_up.done():
            self._given_up.set_result(None)

    async def _fetch(self, blob: Blob, size: int, sha256: str, folder: Path, spare: Path) -> Path:
        async with self._turns:
            self._folder.mkdir(parents=True, exist_ok=True)
            marker = self._folder / FORMAT_FILE
            if (
                not marker.exists() or not marker.stat().st_size
            ):  # Rewriting it on a full disk would empty it.
                marker.write_text(f"{FORMAT_VERSION}\n")
            with tempfile.TemporaryFile(dir=self._folder) as tar:
                if await self._blobs.download(blob, size, tar.write) != sha256:
                    raise ServiceError("their checksum is not the one that the node reported")
                return await asyncio.to_thread(_unpack_whole, tar, folder, spare)


def _unpack_whole(tar: IO[bytes], folder: Path, spare: Path) -> Path:
    """Returns where the files are: in `spare`, if `folder` holds something already."""
    partial = folder.with_name(f".partial-{secrets.token_hex(4)}")
    partial.mkdir()
    try:
        tar.seek(0)
        archive.unpack(tar, partial, replace=False)
        try:
            return partial.rename(folder)
        except OSError:
            if not os.path.lexists(folder):
                raise
            return partial.rename(spare)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
