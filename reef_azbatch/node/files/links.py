"""The signed links that the driver has given out, and the requests for more."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from reef_azbatch.node.files.storage import Abandoned, Forbidden
from reef_azbatch.protocol.shim_pb2 import Link, Links, Message, NeedLinks

MAX_NAMES_PER_REQUEST = 500
_RENEW_AFTER_ERROR_SECONDS = 5.0
_SHORTEST_RENEWAL_SECONDS = 0.1


@dataclass(frozen=True)
class _Held:
    url: str = field(repr=False)
    expires: float


class SignedLinks:
    """Belongs to the loop's thread. A link is kept only while some block below wants it."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._users: Counter[str] = Counter()
        self._held: dict[str, _Held] = {}
        self._asked: dict[str, asyncio.Future[Link]] = {}
        self._asked_at: dict[str, float] = {}  # The oldest first.
        self._unsent: list[str] = []
        self._renewals: dict[str, asyncio.TimerHandle | None] = {}

    @contextlib.contextmanager
    def wanted(self, blob: str) -> Iterator[None]:
        """Ask for a link now, without waiting for it."""
        self._users[blob] += 1
        if blob not in self._held:
            self._ask(blob)
        try:
            yield
        finally:
            self._users[blob] -= 1
            if not self._users[blob]:
                del self._users[blob]
                self._held.pop(blob, None)
                if renewal := self._renewals.pop(blob, None):
                    renewal.cancel()

    def kept_fresh(self, blob: str) -> contextlib.AbstractContextManager[None]:
        """Like `wanted`, and renew the link at half its lifetime."""
        self._renewals.setdefault(blob, None)
        return self.wanted(blob)

    def wait_for(self, blob: str, refused: str | None, abandoned: threading.Event) -> str:
        """For other threads: a link other than the one that was refused, from the driver if need be."""
        answer = asyncio.run_coroutine_threadsafe(self._url(blob, refused), self._loop)
        while not abandoned.is_set():
            if concurrent.futures.wait([answer], timeout=0.1).done:
                return answer.result()
        answer.cancel()
        raise Abandoned

    async def _url(self, blob: str, refused: str | None) -> str:
        held = self._held.get(blob)
        if held and held.url != refused and time.monotonic() < held.expires:
            return held.url
        link = await asyncio.shield(self._ask(blob))
        if not link.url:
            raise Forbidden(link.error)
        return link.url

    def last_url(self, blob: str) -> str | None:
        """The latest link, however old, for when there is no driver to ask."""
        held = self._held.get(blob)
        return held.url if held else None

    def longest_wait(self) -> float:
        """The seconds for which the driver has left a request unanswered."""
        now = time.monotonic()
        return now - next(iter(self._asked_at.values()), now)

    def receive(self, links: Links) -> None:
        for link in links.links:
            self._asked_at.pop(link.blob, None)
            if asked := self._asked.pop(link.blob, None):
                asked.set_result(link)
            if link.url and link.blob in self._users:
                self._held[link.blob] = _Held(link.url, time.monotonic() + link.lifetime_seconds)
            if link.blob in self._renewals:
                if earlier := self._renewals[link.blob]:
                    earlier.cancel()
                delay = link.lifetime_seconds / 2 if link.url else _RENEW_AFTER_ERROR_SECONDS
                delay = max(delay, _SHORTEST_RENEWAL_SECONDS)
                self._renewals[link.blob] = self._loop.call_later(delay, self._ask, link.blob)

    def _ask(self, blob: str) -> asyncio.Future[Link]:
        if blob not in self._asked:
            self._asked[blob] = self._loop.create_future()
            self._asked_at[blob] = time.monotonic()
            if not self._unsent:
                self._loop.call_soon(self._send_requests)
            self._unsent.append(blob)
        return self._asked[blob]

    def _send_requests(self) -> None:
        blobs, self._unsent = self._unsent, []
        for start in range(0, len(blobs), MAX_NAMES_PER_REQUEST):
            self._send(Message(need_links=NeedLinks(blobs=blobs[start : start + MAX_NAMES_PER_REQUEST])))
