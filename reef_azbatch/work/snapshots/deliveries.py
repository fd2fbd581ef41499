"""What one evaluator has been sent of the snapshots."""

import weakref
from collections import deque
from collections.abc import Callable

from reef_azbatch.protocol.calls import Kind
from reef_azbatch.work.snapshots.own_modules import OwnModules
from reef_azbatch.work.snapshots.pickles import Chunk, Numbered
from reef_azbatch.work.snapshots.snapshots import Snapshot


class Deliveries:
    """The evaluator keeps each thing until nothing in the driver refers to it."""

    def __init__(self, put: Callable[[Kind, int, bytes], None]) -> None:
        self._put = put
        self._held: dict[int, weakref.ref[Numbered]] = {}
        self._dropped: deque[int] = deque()  # Filled by the collector, on any thread.
        self._sources = OwnModules()

    def send(self, snapshot: Snapshot) -> int:
        """Send what the evaluator lacks of it, and return its number."""
        if snapshot.number not in self._held:
            self.forget_dropped()
            for item in snapshot.needs():
                if item.number not in self._held:
                    self._hold(item)
                    if isinstance(item, Chunk):
                        self._put(Kind.CHUNK, item.number, item.data)
            self._hold(snapshot)
            self._put(Kind.SNAPSHOT, snapshot.number, snapshot.recipe())
            self._sources = snapshot.sources
        return snapshot.number

    def forget_dropped(self) -> None:
        while self._dropped:
            del self._held[number := self._dropped.popleft()]
            self._put(Kind.FORGET, number, b"")

    def find_module(self, question: bytes) -> bytes:
        return self._sources.answer(question)

    def _hold(self, item: Numbered) -> None:
        number, note = item.number, self._dropped.append
        self._held[number] = weakref.ref(item, lambda _: note(number))
