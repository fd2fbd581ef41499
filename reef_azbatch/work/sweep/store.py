"""A detached sweep in storage. It is among the outputs, which `clean` never touches."""

import asyncio
import os
import re
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from reef_azbatch.cloud.blobs import Blob
from reef_azbatch.cloud.bulk_blobs import claim, pages_under
from reef_azbatch.cloud.shelves import Listed
from reef_azbatch.errors import BadInput, ReefError
from reef_azbatch.jobs.account import Account
from reef_azbatch.protocol import archive
from reef_azbatch.settings import OUTPUTS_CONTAINER
from reef_azbatch.work.sweep import formats
from reef_azbatch.work.sweep.description import Description
from reef_azbatch.work.sweep.folder import DESCRIPTION
from reef_azbatch.work.sweep.ledger import Entry, Ledger, Shelf
from reef_azbatch.work.sweep.shipped import checksum

T = TypeVar("T")

ID_PREFIX = "sweep-"
ROOT = Blob(OUTPUTS_CONTAINER, f"sweeps/v{formats.FORMAT}/")
# What a driver starts from. They may hold secrets, so they go once every item has succeeded.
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
        if (content := await self.account.blobs.read(self.blob(DESCRIPTION))) is None:
            raise BadInput(
                f"There is no sweep {self.id!r} at {self.account.shelves.url}. "
                "`reef-azbatch sweeps` lists them."
            )
        return formats.decode(Description, content, self.blob(DESCRIPTION))

    async def read(self, blob: Blob) -> bytes:
        if (content := await self.account.blobs.read(blob)) is None:
            raise _missing(blob)
        return content

    async def upload(self, name: str, content: IO[bytes]) -> None:
        content.seek(0)
        sha256 = await asyncio.to_thread(checksum, content)
        size = content.tell()
        content.seek(0)
        await self.account.blobs.upload(self.blob(name), content, size, sha256)

    async def download(self, blob: Blob, into: IO[bytes], size: int | None = None) -> None:
        if size is None and (size := await self.account.blobs.size(blob)) is None:
            raise _missing(blob)
        await self.account.blobs.download(blob, size, into.write)

    async def unpack(self, blob: Blob, folder: Path, size: int | None = None) -> None:
        folder.mkdir()
        with tempfile.TemporaryFile(dir=folder.parent) as tar:
            await self.download(blob, tar, size)
            tar.seek(0)
            try:
                await asyncio.to_thread(archive.unpack, tar, folder)
            except archive.UnsafeArchive as error:
                raise ReefError(f"Could not unpack {blob}. {error}") from None

    async def keep(self, entry: Entry, count: int, round: int, folder: Path) -> None:
        """A blob appears only whole, so a try does too."""
        name = entry.place(count) + ("" if entry.shelf is Shelf.DONE else f"-{round}")
        with tempfile.TemporaryFile(dir=folder.parent) as tar:
            await asyncio.to_thread(_pack, folder, tar)
            await self.upload(f"{name}.tar", tar)

    async def pages(self, count: int) -> AsyncIterator[list[StoredTry]]:
        prefix = self.blob("")
        async for page in pages_under(self.account.blobs, prefix, patience=self.account.patience):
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
        listed = await self.account.shelves.under(self.blob("rounds/"))
        return [formats.decode(Round, await self.read(item.blob), item.blob) for item in listed]

    async def last_round(self) -> Round | None:
        if not (rounds := await self.account.shelves.under(self.blob("rounds/"))):
            return None
        return formats.decode(Round, await self.read(rounds[-1].blob), rounds[-1].blob)

    async def claim_round(self, round: Round) -> bool:
        content = formats.encode(round)
        return await claim(self.account.blobs, self._round(round), content, patience=self.account.patience)

    async def write_round(self, round: Round) -> None:
        await self.account.blobs.write(self._round(round), formats.encode(round))

    async def drop_round(self, round: Round) -> None:
        await self.account.blobs.discard(self._round(round), patience=5)

    async def drop_launch(self) -> None:
        for name in (LAUNCH, INPUTS, REQUIREMENTS):
            await self.account.blobs.discard(self.blob(name), patience=5)

    async def delete(self) -> None:
        last: list[Listed] = []  # So that a deletion that was cut short can be repeated.
        async for page in pages_under(self.account.blobs, self.blob(""), patience=self.account.patience):
            last += [item for item in page if item.blob == self.blob(DESCRIPTION)]
            await for_each([item for item in page if item not in last], self.account.shelves.delete)
        await for_each(last, self.account.shelves.delete)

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


def _pack(folder: Path, tar: IO[bytes]) -> None:
    paths = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)
    archive.pack(((path.relative_to(folder).as_posix(), path) for path in paths), tar)


def _missing(blob: Blob) -> ReefError:
    return ReefError(f"{blob} is missing from storage. Restore it, or start the sweep afresh.")
