"""Where each item stands, in five bytes an item."""

from array import array
from dataclasses import dataclass
from enum import Enum

from reef_azbatch.units import counted


class Shelf(str, Enum):
    """Where a try is kept. Nothing on a shelf is ever changed, which is what makes any death harmless."""

    DONE = "done"
    FAILED = "failed"  # The try after which a run gave the item up.
    TRIES = "tries"  # Any other: it was retried, lost or stopped.


@dataclass(frozen=True)
class Entry:
    shelf: Shelf
    number: int
    attempt: int = 0  # Counts the item's tries over all runs. 0 on the shelf of those that are done.

    def place(self, count: int) -> str:
        """Padded, so that names sort in the order of the input."""
        name = f"{self.shelf.value}/{self.number:0{len(str(count))}}"
        return name if self.shelf is Shelf.DONE else f"{name}.{self.attempt}"

    @classmethod
    def parse(cls, shelf: str, name: str, count: int) -> "Entry | None":
        """None for what someone else has put there."""
        try:
            entry = cls(Shelf(shelf), *map(int, name.split(".", 1)))
        except ValueError:
            return None
        ours = entry.place(count) == f"{shelf}/{name}" and 0 <= entry.attempt < 2**31
        return entry if ours and 1 <= entry.number <= count else None


_MISSING, _FAILED, _DONE = range(3)


class Ledger:
    def __init__(self, count: int) -> None:
        self.count = count
        self.done = 0
        self.failed = 0
        self._states = bytearray(count + 1)
        self._attempts = array("I", [0]) * (count + 1)

    @property
    def missing(self) -> int:
        return self.count - self.done - self.failed

    def summary(self, verb: str = "succeeded") -> str:
        failed = f", {self.failed:,} failed" if self.failed else ""
        missing = f", {self.missing:,} unfinished" if self.missing else ""
        return f"{self.done:,} of {counted(self.count, 'item')} {verb}{failed}{missing}."

    def is_missing(self, number: int) -> bool:
        return self._states[number] == _MISSING

    def note(self, entry: Entry, *, forgive: bool = False) -> None:
        """In any order. With `forgive`, a failure leaves the item missing, so that it runs again."""
        number = entry.number
        self._attempts[number] = max(self._attempts[number], entry.attempt)
        failed = entry.shelf is Shelf.FAILED and not forgive
        state = _DONE if entry.shelf is Shelf.DONE else _FAILED if failed else _MISSING
        if state > (before := self._states[number]):
            self._states[number] = state
            self.done += state == _DONE
            self.failed += (state == _FAILED) - (before == _FAILED)

    def next_attempt(self, number: int) -> int:
        self._attempts[number] += 1
        return self._attempts[number]

    def verdict(self, number: int) -> Entry | None:
        """The entry that settled an item in this run."""
        if self._states[number] == _FAILED:
            return Entry(Shelf.FAILED, number, self._attempts[number])
        return Entry(Shelf.DONE, number) if self._states[number] == _DONE else None
