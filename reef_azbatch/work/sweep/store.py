"""A detached sweep in storage. It is among the outputs, which `clean` never touches."""

import asyncio
import os
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from reef_azbatch.cloud.blobs import Blob, Listed
from reef_azbatch.errors import BadInput, ReefError
from reef_azbatch.jobs.account import Account
from reef_azbatch.protocol import archive
from reef_azbatch.settings import OUTPUTS_CONTAINER
from reef_azbatch.storage import content, records
from reef_azbatch.work.sweep.description import Description
from reef_azbatch.work.sweep.folder import DESCRIPTION
from reef_azbatch.work.sweep.ledger import Entry, Ledger, Shelf

T = TypeVar("T")

ID_PREFIX = "sweep-"
ROOT = Blob(OUTPUTS_CONTAINER, f"sweeps/v{records.FORMAT}/")
# What a driver starts from. They go once every item has succeeded.
LAUNCH, INPUTS, REQUIREMENTS = "launch.json", "inputs.tar", "requirements.tar"
PARALLEL_CALLS = 16
_TRY = re.compile(r"(\w+)/([\d.]+?)(?:-(\d+))?\.tar")


@dataclass(frozen=True)
class Round:
    """One job's go at the sweep: the first, or a resumption."""

    number: int
    claimed: float
    job_id: str | None = None  # None while it is being submitted.


@dataclass(frozen=True)
class StoredTry:
    entry: Entry
    round: int  # 0 for one that is done.
    listed: Listed


def new_id() -> str:
    return f"{ID_PREFIX}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


class Store:
    def __init__(self, account: Account, id: str) -> None:
        self.account = account
        self.id = id

    def blob(self, name: str) -> Blob:
        return Blob(ROOT.container, f"{ROOT.name}{self.id}/{name}")

    async def description(self) -> Description:
        if (stored := await self.account.blobs.read(self.blob(DESCRIPTION))) is None:
            raise BadInput(
                f"There is no sweep {self.id!r} at {self.account.blobs.url}. "
                "`reef-azbatch sweeps` lists them."
            )
        return records.decode(Description, stored, self.blob(DESCRIPTION))

    async def read(self, blob: Blob) -> bytes:
        if (stored := await self.account.blobs.read(blob)) is None:
            raise _missing(blob)
        return stored

    async def upload(self, name: str, file: IO[bytes]) -> None:
        await content.upload(self.account.blobs, self.blob(name), file)

    async def download(self, blob: Blob, into: IO[bytes]) -> None:
        await content.download(self.account.blobs, blob, await self._size(blob), into)

    async def unpack(self, blob: Blob, folder: Path, size: int | None = None) -> None:
        folder.mkdir()
        try:
            await content.download_archive(self.account.blobs, blob, size or await self._size(blob), folder)
        except archive.UnsafeArchive as error:
            raise ReefError(f"Could not unpack {blob}. {error}") from None

    async def keep(self, entry: Entry, count: int, round: int, folder: Path) -> None:
        """A blob appears only whole, so a try does too."""
        name = entry.place(count) + ("" if entry.shelf is Shelf.DONE else f"-{round}")
        paths = (Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files)
        members = ((path.relative_to(folder).as_posix(), path) for path in paths)
        await content.upload_archive(
            self.account.blobs, self.blob(f"{name}.tar"), members, scratch=folder.parent
        )

    async def _size(self, blob: Blob) -> int:
        if (size := await self.account.blobs.size(blob)) is None:
            raise _missing(blob)
        return size

    async def pages(self, count: int) -> AsyncIterator[list[StoredTry]]:
        prefix = self.blob("")
        async for page in self.account.blobs.pages(prefix):
            names = ((_TRY.fullmatch(item.blob.name.removeprefix(prefix.name)), item) for item in page)
            yield [
                StoredTry(entry, int(match[3] or 0), item)
                for match, item in names
                if match and (entry := Entry.parse(match[1], match[2], count))
            ]

    async def ledger(self, count: int, *, forgive_before: int = 0) -> Ledger:
        """Items that failed in rounds before `forgive_before` count as missing."""
        ledger = Ledger(count)
        async for page in self.pages(count):
            for stored in page:
                ledger.note(stored.entry, forgive=stored.round < forgive_before)
        return ledger

    async def rounds(self) -> list[Round]:
        listed = await self.account.blobs.under(self.blob("rounds/"))
        return [records.decode(Round, await self.read(item.blob), item.blob) for item in listed]

    async def last_round(self) -> Round | None:
        if not (rounds := await self.account.blobs.under(self.blob("rounds/"))):
            return None
        return records.decode(Round, await self.read(rounds[-1].blob), rounds[-1].blob)

    async def claim_round(self, round: Round) -> bool:
        return await self.account.blobs.claim(self._round(round), records.encode(round))

    async def write_round(self, round: Round) -> None:
        await self.account.blobs.write(self._round(round), records.encode(round))

    async def drop_round(self, round: Round) -> None:
        await self.account.blobs.discard(self._round(round), retry_timeout=5)

    async def drop_launch(self) -> None:
        for name in (LAUNCH, INPUTS, REQUIREMENTS):
            await self.account.blobs.discard(self.blob(name), retry_timeout=5)

    async def delete(self) -> None:
        last: list[Listed] = []  # So that a deletion that was cut short can be repeated.
        async for page in self.account.blobs.pages(self.blob("")):
            last += [item for item in page if item.blob == self.blob(DESCRIPTION)]
            await for_each([item for item in page if item not in last], self.account.blobs.delete)
        await for_each(last, self.account.blobs.delete)

    def _round(self, round: Round) -> Blob:
        return self.blob(f"rounds/{round.number:04}.json")


async def for_each(things: list[T], work: Callable[[T], Awaitable[object]]) -> None:
    queue = iter(things)

    async def worker() -> None:
        for thing in queue:
            await work(thing)

    workers = [asyncio.create_task(worker()) for _ in range(PARALLEL_CALLS)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.wait(workers)


def _missing(blob: Blob) -> ReefError:
    return ReefError(f"{blob} is missing from storage. Restore it, or start the sweep afresh.")
