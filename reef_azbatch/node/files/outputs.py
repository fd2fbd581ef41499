"""Stores a process's declared outputs: as plain blobs, or as one tar that is streamed to spare the disk."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import IO, cast

from reef_azbatch.node.files.matching import Selection
from reef_azbatch.node.files.plain_outputs import PlainOutputs
from reef_azbatch.node.files.storage import Storage
from reef_azbatch.node.files.uploads import Upload
from reef_azbatch.node.messages import Explained, describe, presentable
from reef_azbatch.node.threads import Threads
from reef_azbatch.protocol import archive
from reef_azbatch.protocol.shim_pb2 import StoredOutputs

MOST_PROBLEMS = 20
_PARALLEL_UPLOADS = 4
_DRIVER_AWAY_SECONDS = 30


class Outputs:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._plain = PlainOutputs(storage, storage.links)
        self._disk = Threads(2)
        self._network = Threads(_PARALLEL_UPLOADS)

    async def store(
        self, folder: Path, patterns: Sequence[str], blob: str
    ) -> tuple[StoredOutputs | None, list[str]]:
        """Return what was stored, if anything, and what went wrong."""
        selection = await self._disk.run(Selection, folder, patterns)
        stored, problems = await self._store_tar(selection.members, blob)
        return stored, [presentable(problem) for problem in problems + _abridged(selection.problems)]

    async def store_plain(
        self, folder: Path, patterns: Sequence[str], prefix: str, blob: str
    ) -> tuple[StoredOutputs | None, list[str]]:
        """As `store`, but only the files that cannot go below `prefix` go in the tar."""
        selection = await self._disk.run(Selection, folder, patterns)
        files = await self._disk.run(lambda: [member for member in selection.members if member[1].is_file()])
        stored = None
        storing = asyncio.ensure_future(self._plain.store(files, prefix))
        try:
            # Each plain blob needs a link from the driver, which may be gone for good. The tar's is at hand.
            while not stored and not (await asyncio.wait([storing], timeout=1))[0]:
                if self._storage.links.longest_wait() > _DRIVER_AWAY_SECONDS:
                    stored, _ = await self._store_tar(files, blob)
            problems, names = await storing
        finally:
            storing.cancel()
        if len(names) == len(files):
            stored = None  # The driver came back, and need not download them.
        elif not stored:
            stored, failures = await self._store_tar([file for file in files if file[0] not in names], blob)
            problems += failures
            if stored:
                problems[0] += " What was not uploaded goes to the results folder instead."
        return stored, [presentable(problem) for problem in _abridged(problems + selection.problems)]

    async def _store_tar(
        self, members: list[tuple[str, Path]], blob: str
    ) -> tuple[StoredOutputs | None, list[str]]:
        try:
            return await self._network.run(self._upload, members, blob) if members else None, []
        except Explained as error:
            return None, [f"Could not upload the outputs. {error}"]
        except OSError as error:
            return None, [f"Could not read the outputs: {describe(error)}."]

    def _upload(self, members: list[tuple[str, Path]], blob: str) -> StoredOutputs:
        upload = Upload(self._storage, blob)
        archive.pack(members, cast(IO[bytes], upload))
        upload.commit()
        return StoredOutputs(sha256=upload.digest.hexdigest(), size=upload.size)


def _abridged(problems: list[str]) -> list[str]:
    if len(problems) <= MOST_PROBLEMS:
        return problems
    return [*problems[:MOST_PROBLEMS], f"There were {len(problems) - MOST_PROBLEMS} more such problems."]
