"""The calls that need one size of container, and the containers of that size."""

import heapq
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reef_azbatch.compute.evaluators.call import Call
from reef_azbatch.compute.fleet import Fleet


class Size(NamedTuple):
    cores: int
    memory: int | None  # None for the cores' share of the node, which is not enforced.
    gpus: int

    def holds(self, other: "Size") -> bool:
        # Memory that was asked for is a limit too, so a call that names none needs a container without one.
        if other.memory is None or self.memory is None:
            enough_memory = other.memory == self.memory
        else:
            enough_memory = self.memory >= other.memory
        return enough_memory and self.cores >= other.cores and self.gpus >= other.gpus


@dataclass(eq=False)
class Lane:
    size: Size
    fleet: Fleet
    waiting: int = 0  # The calls in the backlog; cancelled ones stay in the heap until they surface.
    unfinished: int = 0
    needed_all_at: float = 0.0  # When it last had a call for each container that it has asked for.
    # Pairs of numbers, which the garbage collector need not follow.
    _heap: list[tuple[float, int]] = field(default_factory=list)
    _calls: dict[int, Call[Any]] = field(default_factory=dict)

    def add(self, call: Call[Any]) -> None:
        """Dearest first, and otherwise in the order of submission, which a returned call keeps."""
        assert call._work
        heapq.heappush(self._heap, (-(call._work.needs.cost or 0.0), call._order))
        self._calls[call._order] = call
        call._in_backlog = True
        self.waiting += 1

    def first(self) -> Call[Any] | None:
        while self._heap:
            if not (call := self._calls[self._heap[0][1]])._over:
                return call
            del self._calls[heapq.heappop(self._heap)[1]]
        return None

    def take(self) -> Call[Any]:
        """The call that `first` has just given."""
        self.waiting -= 1
        call = self._calls.pop(heapq.heappop(self._heap)[1])
        call._in_backlog = False
        return call

    def calls(self) -> list[Call[Any]]:
        return [call for _, order in sorted(self._heap) if not (call := self._calls[order])._over]
