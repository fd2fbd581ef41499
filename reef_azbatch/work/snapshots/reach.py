"""Works out, from the graph of `uses`, what one call may read and what the driver's program may write."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from reef_azbatch.work.snapshots.uses import ONLY_READS, Uses

_READS_ANY = {"getattr", "vars", "globals", "eval", ".__dict__"}


class Block(NamedTuple):
    """The block of a guard that sets its own flag."""

    word: str
    flag: str
    writes: set[str]
    is_set_up: bool
    is_passed: bool  # By the call.
    outsiders: set[str]  # The words that the call may read without having passed the guard.


class Reach:
    """Args:
    call: The words of the call's own code.
    modules: Those that the call leads a worker to import.
    program: The words of the code that the driver has run for certain, or may have.
    """

    def __init__(self, uses: Uses, call: Collection[str], modules: Collection[str], program: Collection[str]):
        self._uses = uses
        unnamed, tops = [f"{name}::" for name in modules], [f"{name}:" for name in modules]
        running = self._run([*call, *unnamed])
        self._read = self._reading([*running, *tops])
        self._read_by: dict[str, set[str]] = {}
        ran = self._run([*program, *call, *unnamed])
        self.by_import = self._writes(self._run(tops))
        self.by_call = self._writes(running)
        self.by_program = self._writes(ran)
        # Any method of a library's object may change it. Those that the call uses too are taken to read.
        methods = {
            word[1:] + "(" for word in ran - running if word[:1] == "." and not ONLY_READS.fullmatch(word[1:])
        }
        self.by_methods = self._writes({"+" + word for word in methods})
        blocks = {word: self._block(word, call, running) for word in ran & uses.guards.keys()}
        self.blocks = {word: block for word, block in blocks.items() if "=" + block.flag in block.writes}
        self.unguarded = self._writes(self._run([*program, *call, *unnamed], skipping=self.blocks))

    def reads(self, words: Iterable[str], *, public: bool) -> bool:
        return not self._read.isdisjoint(words) or (public and not self._read.isdisjoint(_READS_ANY))

    def read_by(self, word: str) -> set[str]:
        if word not in self._read_by:
            self._read_by[word] = self._reading([word])
        return self._read_by[word]

    def _reading(self, words: Iterable[str]) -> set[str]:
        return _closure(words, lambda word: self._uses.words.get(word) or [word.removeprefix("<")])

    def _run(self, words: Iterable[str], skipping: Collection[str] = ()) -> set[str]:
        return _closure(words, lambda word: () if word in skipping else self._uses.words.get(word, ()))

    def _writes(self, words: set[str]) -> set[str]:
        def also(word: str) -> list[str]:
            aliases = self._uses.aliases.get(word[1:], ()) if word[0] != "=" else ()
            return [each if each[0] == "+" else word[0] + each for each in aliases]

        return _closure((word for word in words if word[1:] and word[0] in "=+*%"), also)

    def _block(self, word: str, call: Collection[str], running: set[str]) -> Block:
        guard, inside = self._uses.guards[word], self._run([word])
        codes = {each: self._uses.words.get(each, set()) for each in running - inside if ":" in each}
        holders = {each for each, words in codes.items() if word in words}
        passing = {word, *("!" + each.replace(".", ":").rpartition(":")[2] for each in holders)}
        outsiders = set(call).union(*(words for words in codes.values() if passing.isdisjoint(words)))
        return Block(word, guard.flag, self._writes(inside), guard.is_set_up, word in self._read, outsiders)


def _closure(start: Iterable[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    reached = new = set(start)
    while new := {each for word in new for each in following(word)} - reached:
        reached = reached | new
    return reached
