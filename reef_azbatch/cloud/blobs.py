"""Blob storage: staged inputs, stored outputs, and the narrow links that shims use for both."""

import asyncio
import base64
import contextlib
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from azure.storage.blob import BlobBlock
from azure.storage.blob.aio import BlobClient, BlobServiceClient

from reef_azbatch.cloud.blob_urls import BlobUrl
from reef_azbatch.cloud.calls import call, client_options
from reef_azbatch.cloud.credentials import Tokens
from reef_azbatch.cloud.links import Signer
from reef_azbatch.errors import ServiceError, SettingsError
from reef_azbatch.settings import INPUTS_CONTAINER, OUTPUTS_CONTAINER, Account, Timeouts
from reef_azbatch.units import MIB

# The version of the layout and the formats beneath it.
LAYOUT = "v1"
BLOCK_BYTES = 8 * MIB
MAX_BLOCKS = 50_000
PARALLEL_BLOCKS = 4
# `clean` removes staged inputs that look unused for a week, so a use is written down this often.
REFRESH_SECONDS = 86400.0


class ContentChanged(Exception):
    """What was read for upload is not what the blob's name promises."""


@dataclass(frozen=True)
class Blob:
    container: str
    name: str

    def __str__(self) -> str:
        return f"{self.container}/{self.name}"


def input_blob(sha256: str) -> Blob:
    return Blob(INPUTS_CONTAINER, f"{LAYOUT}/{sha256}")


def job_blob(job_id: str, name: str) -> Blob:
    return Blob(OUTPUTS_CONTAINER, f"{LAYOUT}/{job_id}/{name}")


def output_blob(job_id: str, process_id: str, folder: str | None = None) -> Blob:
    """The last part of the name, less `.tar`, is the folder that the outputs are collected into."""
    return job_blob(job_id, f"{process_id}/{folder}.tar" if folder else f"{process_id}.tar")


def locator_blob(job_id: str) -> Blob:
    return Blob(INPUTS_CONTAINER, f"{LAYOUT}/gateways/{job_id}")


def farewell_blob(job_id: str, container_id: str) -> Blob:
    return job_blob(job_id, f"{container_id}.farewell")


class Blobs:
    def __init__(self, account: Account, timeouts: Timeouts, tokens: Tokens) -> None:
        self.account = account
        key: str | None = None
        if account.storage_connection_string:
            try:
                self.service = BlobServiceClient.from_connection_string(
                    account.storage_connection_string, **client_options(account)
                )
                key = str(self.service.credential.account_key)
                base64.b64decode(key, validate=True)
            except (ValueError, AttributeError):
                raise SettingsError(
                    "storage_connection_string (AZURE_STORAGE_CONNECTION_STRING) must have an AccountName "
                    "and an AccountKey. Copy it whole from `az storage account show-connection-string`."
                ) from None
        elif (account.storage_url or "").startswith("https:"):
            credential: Any = tokens
            self.service = BlobServiceClient(account.storage_url or "", credential, **client_options(account))
        else:
            raise SettingsError("storage_url must start with https://, since tokens travel on it.")
        self.signer = Signer(self.service, key)
        # An orphaned shim, which can ask for no new link, must still be able to use its last one.
        self.link_lifetime = max(3600.0, 3 * timeouts.orphan_timeout)
        self._patience = timeouts.orphan_timeout

    async def prepare(self, *, patience: float) -> None:
        """Make the two containers, which also proves the credential."""
        for name in (INPUTS_CONTAINER, OUTPUTS_CONTAINER):
            try:
                create = partial(self.service.create_container, name)
                await call(f"create the storage container {name!r}", create, patience=patience)
            except ServiceError as error:
                if error.code != "ContainerAlreadyExists":
                    raise
        await self.signer.prepare(patience=patience)

    async def close(self) -> None:
        await self.service.close()

    def link(self, blob: Blob, *, write: bool, lifetime: float | None = None) -> str:
        """A URL that can only read, or only write, this one blob; by default for `link_lifetime`."""
        return self.permit(blob, "w" if write else "r", lifetime)

    def permit(self, blob: Blob | BlobUrl, permissions: str, lifetime: float | None = None) -> str:
        """A URL with these SAS permissions for one blob. One that is not ours to sign stays as it came."""
        if isinstance(blob, BlobUrl) and not self.signs_for(blob):
            return f"{blob}?{blob.sas}" if blob.sas else str(blob)
        query = self.signer.sign(blob.container, blob.name, permissions, lifetime or self.link_lifetime)
        return f"{blob if isinstance(blob, BlobUrl) else self._client(blob).url}?{query}"

    def signs_for(self, url: BlobUrl) -> bool:
        """Whether it is in the job's storage account, and brings no SAS of its own."""
        own = str(self.service.url).partition("?")[0].rstrip("/")
        return not url.sas and url.account.lower() == own.lower()

    async def read(self, blob: Blob) -> bytes | None:
        """All of a small blob, or None if there is no such blob."""

        async def fetch() -> bytes:
            return await (await self._client(blob).download_blob()).readall()

        try:
            return await call(f"download {blob}", fetch, patience=self._patience)
        except ServiceError as error:
            if error.status == 404:
                return None
            raise

    async def write(self, blob: Blob, content: bytes) -> None:
        send = partial(self._client(blob).upload_blob, content, overwrite=True)
        await call(f"upload {blob}", send, patience=self._patience)

    async def size(self, blob: Blob) -> int | None:
        """None if there is no such blob."""
        try:
            properties = await call(
                f"look for {blob}", self._client(blob).get_blob_properties, patience=self._patience
            )
        except ServiceError as error:
            if error.status == 404:
                return None
            raise
        return int(properties.size)

    async def reuse(self, blob: Blob, size: int) -> bool:
        """Whether a staged input is already there. If so, it is safe from `clean` for days to come."""
        client = self._client(blob)
        try:
            found = await call(f"look for {blob}", client.get_blob_properties, patience=self._patience)
            if found.size != size:
                return False
            if time.time() - found.last_modified.timestamp() > REFRESH_SECONDS:
                # Any write moves Last-Modified, and this one leaves the content alone.
                touch = partial(client.set_blob_metadata, found.metadata | {"used": str(int(time.time()))})
                await call(f"mark {blob} as used", touch, patience=self._patience)
        except ServiceError as error:
            if error.status == 404:
                return False
            raise
        return True

    async def upload(self, blob: Blob, content: IO[bytes], size: int, sha256: str) -> None:
        """Store `content`. The blob appears only whole, and only if it has this checksum."""
        client = self._client(blob)
        send = partial(call, f"upload {blob}", patience=self._patience)
        block_bytes = max(BLOCK_BYTES, -(-size // MAX_BLOCKS))
        digest = hashlib.sha256()

        def read_block() -> bytes:
            digest.update(block := content.read(block_bytes))
            return block

        def verify() -> None:
            if digest.hexdigest() != sha256:
                raise ContentChanged

        if size <= block_bytes:
            whole = await asyncio.to_thread(read_block)
            verify()
            await self.write(blob, whole)
            return
        blocks: list[BlobBlock] = []
        sending: list[asyncio.Task[object]] = []
        try:
            while block := await asyncio.to_thread(read_block):
                # Named for the content so far, so that drivers uploading at once cannot mix their blocks.
                blocks.append(BlobBlock(digest.hexdigest()[:32]))
                sending.append(asyncio.create_task(send(partial(client.stage_block, blocks[-1].id, block))))
                if len(sending) == PARALLEL_BLOCKS:
                    await sending.pop(0)
            await asyncio.gather(*sending)
        finally:
            for task in sending:
                task.cancel()
        verify()
        await send(lambda: client.commit_block_list(blocks))

    async def download(self, blob: Blob, size: int, write: Callable[[bytes], object]) -> str:
        """Pass the first `size` bytes to `write`, in order and off the loop, and return their checksum."""
        client = self._client(blob)
        digest = hashlib.sha256()

        async def fetch(offset: int) -> bytes:
            return await (await client.download_blob(offset, min(BLOCK_BYTES, size - offset))).readall()

        def store(block: bytes) -> None:
            digest.update(block)
            write(block)

        for offset in range(0, size, BLOCK_BYTES):
            block = await call(f"download {blob}", partial(fetch, offset), patience=self._patience)
            await asyncio.to_thread(store, block)
        return digest.hexdigest()

    async def discard(self, blob: Blob, *, patience: float) -> None:
        """Delete a blob whose content is safe elsewhere. Failing to costs only storage."""
        with contextlib.suppress(ServiceError):
            await call(f"delete {blob}", self._client(blob).delete_blob, patience=patience)

    def _client(self, blob: Blob) -> BlobClient:
        return self.service.get_blob_client(blob.container, blob.name)
