"""Stores each output file as a blob of its own, below a prefix of the user's."""

import asyncio
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from reef_azbatch.node.files.links import LinkBook
from reef_azbatch.node.files.storage import BLOCK_BYTES, Rejected, Storage
from reef_azbatch.node.files.uploads import NewBlob
from reef_azbatch.node.messages import Explained, describe
from reef_azbatch.node.threads import Threads

_PARALLEL_UPLOADS = 8


class PlainOutputs:
    def __init__(self, storage: Storage, links: LinkBook) -> None:
        self._storage = storage
        self._links = links
        self._network = Threads(_PARALLEL_UPLOADS)

    async def store(self, members: Sequence[tuple[str, Path]], prefix: str) -> tuple[list[str], set[str]]:
        """Return what went wrong, and the names that were stored."""
        waiting = deque(members)
        problems: list[str] = []
        fatal: list[str] = []
        stored: set[str] = set()

        async def work() -> None:
            while waiting and not fatal:
                name, path = waiting.popleft()
                if any(c < " " or c == "\\" or "\ud800" <= c <= "\udfff" for c in name):
                    problems.append(f"{name!r} was skipped: a blob cannot have that name. Rename it.")
                    continue
                blob = prefix + quote(name, safe="/=")
                try:
                    with self._links.wanted(blob):
                        await self._network.run(self._upload, path, blob)
                    stored.add(name)
                except Rejected as error:
                    problems.append(f"Could not upload {name!r}. {error}")
                except Explained as error:
                    # The other files would each wait as long, to fail in the same way.
                    fatal.append(f"Could not upload {name!r}. {error}")
                except OSError as error:
                    problems.append(f"Could not read {name!r}: {describe(error)}.")

        await asyncio.gather(*(work() for _ in range(_PARALLEL_UPLOADS)))
        if more := len(fatal[1:]) + len(waiting):
            fatal[1:] = [f"For that reason, {more} more of the outputs were not uploaded."]
        return fatal + sorted(problems), stored

    def _upload(self, path: Path, blob: str) -> None:
        upload = NewBlob(self._storage, blob)
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                upload.write(block)
        upload.commit()
