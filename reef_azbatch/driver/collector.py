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
from reef_azbatch.core.notices import Exit
from reef_azbatch.driver.collected_notes import add_note
from reef_azbatch.driver.folder_contents import FORMAT_FILE as FORMAT_FILE
from reef_azbatch.driver.launch_spec import LaunchSpec
from reef_azbatch.driver.loop.job_loop import first_of
from reef_azbatch.errors import ServiceError
from reef_azbatch.protocol import archive
from reef_azbatch.settings import DriverSpec, submitted

log = logging.getLogger(__name__)

PARALLEL_DOWNLOADS = 8
# The version of a job's results folder, which holds one folder of plain files for each process.
FORMAT_VERSION = "1"


class Collector:
    def __init__(self, blobs: Blobs, job_id: str, driver: DriverSpec) -> None:
        self._blobs = blobs
        self._job_id = job_id
        self._folder = driver.results_dir / job_id
        # A submitted driver's disk goes with its node, so its outputs stay in storage, to be fetched.
        self._runner_folder = submitted.runner_folder() if driver.in_job else None
        self._turns = asyncio.Semaphore(PARALLEL_DOWNLOADS)
        self._given_up = asyncio.get_running_loop().create_future()

    async def collect(self, process_id: str, spec: LaunchSpec, exited: Exit, size: int, sha256: str) -> Exit:
        """The same exit, with the folder or with what went wrong. The blob goes only after success."""
        blob = output_blob(self._job_id, process_id, spec.output_folder)
        folder = self._folder / (spec.output_folder or process_id)
        spare = folder.with_name(f"{folder.name}.{process_id}")
        fetching = asyncio.create_task(self._fetch(blob, size, sha256, folder, spare))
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
            log.warning("Process %s: %s", process_id, message)
            return replace(exited, output_errors=(*exited.output_errors, message))
        if self._runner_folder:
            await add_note(self._runner_folder, process_id, blob.name, folder)
        else:
            await self._blobs.discard(blob, patience=self._blobs.account.service_timeout)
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
