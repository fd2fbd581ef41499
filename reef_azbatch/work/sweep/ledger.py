"""Tracks the state of each item, in five bytes for each."""

from array import array
from dataclasses import dataclass
from enum import Enum

from reef_azbatch.units import counted


class TryKind(str, Enum):
    """The folder in which a try is kept. A kept try is never changed, so a crash cannot damage it."""

    DONE = "done"
    FAILED = "failed"  # The try after which a run gave the item up.
    TRIES = "tries"  # A try that was retried, lost or stopped.


@dataclass(frozen=True)
class Entry:
    kind: TryKind
    number: int
    attempt: int = 0  # Counts the item's tries over all runs. It is 0 for a try that succeeded.

    def place(self, count: int) -> str:
        """The try's path. Its number is padded, so that paths sort in the order of the input."""
        name = f"{self.kind.value}/{self.number:0{len(str(count))}}"
        return name if self.kind is TryKind.DONE else f"{name}.{self.attempt}"

    @classmethod
    def parse(cls, kind: str, name: str, count: int) -> "Entry | None":
        """Returns None for a name that is not one of ours."""
        try:
            entry = cls(TryKind(kind), *map(int, name.split(".", 1)))
        except ValueError:
            return None
        ours = entry.place(count) == f"{kind}/{name}" and 0 <= entry.attempt < 2**31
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

    def note(self, entry: Entry, *, retry_failed: bool = False) -> None:
        """Count a try, in any order. With `retry_failed`, a failure leaves the item missing."""
        number = entry.number
        self._attempts[number] = max(self._attempts[number], entry.attempt)
        failed = entry.kind is TryKind.FAILED and not retry_failed
        state = _DONE if entry.kind is TryKind.DONE else _FAILED if failed else _MISSING
        if state > (before := self._states[number]):
            self._states[number] = state
            self.done += state == _DONE
            self.failed += (state == _FAILED) - (before == _FAILED)

    def next_attempt(self, number: int) -> int:
        self._attempts[number] += 1
        return self._attempts[number]

    def final_entry(self, number: int) -> Entry | None:
        """The try with which the item succeeded or was given up, or None if it is missing."""
        if self._states[number] == _FAILED:
            return Entry(TryKind.FAILED, number, self._attempts[number])
        return Entry(TryKind.DONE, number) if self._states[number] == _DONE else None
