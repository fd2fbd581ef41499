"""Blob storage as those see it who look back at jobs: listing, growing logs, and careful deletion."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TypeVar

from azure.storage.blob.aio import BlobClient

from reef_azbatch.cloud.blobs import Blob, Blobs
from reef_azbatch.cloud.calls import call, client_options
from reef_azbatch.errors import ServiceError
from reef_azbatch.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class Listed:
    blob: Blob
    size: int
    modified: datetime
    etag: str = ""


class Shelves:
    def __init__(self, blobs: Blobs, settings: Settings, *, patience: float) -> None:
        self._blobs = blobs
        self._settings = settings
        self._patience = patience

    @property
    def url(self) -> str:
        return str(self._blobs.service.url).partition("?")[0].rstrip("/")

    async def under(self, prefix: Blob) -> list[Listed]:
        """In the order of their names. A missing container has none."""
        container = self._blobs.service.get_container_client(prefix.container)

        async def pages() -> list[Listed]:
            return [
                Listed(Blob(prefix.container, item.name), item.size, item.last_modified, item.etag)
                async for item in container.list_blobs(name_starts_with=prefix.name)
            ]

        return await self._list(prefix, pages)

    async def folders(self, prefix: Blob) -> list[str]:
        """The names of the folders just under `prefix`, however many blobs they hold."""
        container = self._blobs.service.get_container_client(prefix.container)

        async def pages() -> list[str]:
            names = [item.name async for item in container.walk_blobs(name_starts_with=prefix.name)]
            return [name[len(prefix.name) : -1] for name in names if name.endswith("/")]

        return await self._list(prefix, pages)

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        async def fetch() -> bytes:
            return await (await self._client(blob).download_blob(offset, length)).readall()

        return await call(f"download {blob}", fetch, patience=self._patience)

    async def read_by_link(self, blob: Blob) -> bytes:
        """Read as a node does, with a signed link and no credential."""
        link = self._blobs.link(blob, write=False)
        async with BlobClient.from_blob_url(link, **client_options(self._settings)) as client:

            async def fetch() -> bytes:
                return await (await client.download_blob()).readall()

            return await call(f"download {blob} through a signed link", fetch, patience=self._patience)

    async def append(self, blob: Blob, offset: int, data: bytes) -> None:
        """Add to a blob that has one writer and `offset` bytes. At 0, the blob is made first."""
        client = self._client(blob)
        if not offset:
            await call(f"create {blob}", client.create_append_blob, patience=self._patience)
        try:
            add = partial(client.append_block, data, appendpos_condition=offset)
            await call(f"append to {blob}", add, patience=self._patience)
        except ServiceError as error:
            # That answers an earlier try whose reply was lost.
            if error.code != "AppendPositionConditionNotMet":
                raise

    async def delete(self, listed: Listed) -> bool:
        """Delete a blob unless it has been touched since it was listed. Returns whether it is gone."""
        delete = partial(self._client(listed.blob).delete_blob, if_unmodified_since=listed.modified)
        try:
            await call(f"delete {listed.blob}", delete, patience=self._patience)
        except ServiceError as error:
            if error.status not in (404, 412):
                raise
            return error.status == 404
        return True

    async def _list(self, prefix: Blob, pages: Callable[[], Awaitable[list[T]]]) -> list[T]:
        try:
            return await call(f"list {prefix}", pages, patience=self._patience)
        except ServiceError as error:
            if error.status == 404:
                return []
            raise

    def _client(self, blob: Blob) -> BlobClient:
        return self._blobs.service.get_blob_client(blob.container, blob.name)
