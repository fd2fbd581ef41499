"""Opens both services of an account, for tools that need no running job."""

import contextlib
from collections.abc import AsyncIterator

from reef_azbatch.cloud.batch import Batch
from reef_azbatch.cloud.blobs import Blobs
from reef_azbatch.cloud.credentials import Tokens
from reef_azbatch.settings import Settings


@contextlib.asynccontextmanager
async def open_account(settings: Settings) -> AsyncIterator[tuple[Batch, Blobs]]:
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((tokens := Tokens(settings)).close)
        stack.push_async_callback((blobs := Blobs(settings, settings, tokens)).close)
        stack.push_async_callback((batch := Batch(settings, tokens)).close)
        yield batch, blobs
