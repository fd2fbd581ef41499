"""Reads the end of a file on a node, through Batch."""

from collections.abc import AsyncIterator, Awaitable, Callable

from reef_azbatch.cloud.calls import call
from reef_azbatch.cloud.sdk import models
from reef_azbatch.errors import ServiceError
from reef_azbatch.protocol.contract import STDERR_TAIL_BYTES

RETRY_SECONDS = 3.0


async def read_tail(
    describe: Callable[..., Awaitable[models.BatchFileProperties]],
    download: Callable[..., Awaitable[AsyncIterator[bytes]]],
    *location: str,
) -> str:
    """The end of the file, or "" if it cannot be had: files die with their node."""

    async def read() -> bytes:
        size = int((await describe(*location)).content_length)
        if not size:
            return b""
        chunks = await download(*location, ocp_range=f"bytes={max(0, size - STDERR_TAIL_BYTES)}-{size - 1}")
        return b"".join([chunk async for chunk in chunks])

    try:
        return (await call("read a file on a node", read, retry_timeout=RETRY_SECONDS)).decode(
            errors="replace"
        )
    except ServiceError:
        return ""
