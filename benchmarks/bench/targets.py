"""What is measured, and what each figure is held against."""

from collections.abc import Mapping
from dataclasses import dataclass

from bench.contenders import CONTENDERS


@dataclass(frozen=True)
class Trial:
    function: str  # In this package, as "module.function". It is given a contender's name.
    contenders: tuple[str, ...] = ("reef",)
    most_rounds: int = 99


TRIALS = {
    "overheads": Trial("calls.overheads", tuple(CONTENDERS)),
    "mixed": Trial("calls.mixed", ("reef", "ProcessPool", "Ray tasks")),
    "launches": Trial("launches.launches", ("reef", "local loop", "two loops")),
    "shim": Trial("launches.shim_memory", most_rounds=3),
    "wide": Trial("calls.wide", most_rounds=3),
    "distant": Trial("calls.distant", most_rounds=3),
    "files": Trial("launches.many_files", most_rounds=3),
    "items": Trial("launches.task_for_each", ("reef", "a task each"), most_rounds=3),
    "million": Trial("calls.many_calls", most_rounds=3),
    "containers": Trial("scale.containers", most_rounds=3),
}


@dataclass(frozen=True)
class Goal:
    limit: float
    peer: str = ""  # If given, the limit is a multiple of this contender's figure.
    at_least: bool = False

    def judge(self, medians: Mapping[str, float]) -> str:
        if self.peer and self.peer not in medians:
            return f"not compared with {self.peer}"
        value = medians["reef"] / medians.get(self.peer, 1.0)
        met = value >= self.limit if self.at_least else value <= self.limit
        got = f"{value:.2f} x {self.peer}, " if self.peer else ""
        return f"{got}goal {'>=' if self.at_least else '<='} {self.limit:g}: {'met' if met else 'MISSED'}"


FIGURES: dict[str, tuple[str, list[Goal]]] = {
    "no-op rate": ("No-op calls a second", [Goal(2, "ProcessPool", True), Goal(4, "Ray actors", True)]),
    "watched rate": ("The same, read with as_completed", []),
    "round trip": ("Round trip, ms", [Goal(1, "Ray actors")]),
    "mixed": ("Mixed lengths, % over greedy", [Goal(10)]),
    "wide": ("One-second calls on 32 evaluators, % over ideal", [Goal(0.5)]),
    "100 MB": ("100 MB there and back, s", [Goal(1, "ProcessPool")]),
    "launch rate": (
        "Launches a second: two containers, beside one local loop and two",
        [Goal(0.5, "local loop", True)],
    ),
    "cold start": ("Import to first result, s", [Goal(1.25, "Dask")]),
    "recovery": ("Killed worker to retried result, s", [Goal(1, "Ray tasks")]),
    "shim memory": ("Shim's resident memory after launches and calls, MB", [Goal(40)]),
    "shim after files": ("Once it has moved a file each way too, MB", [Goal(40)]),
    "shim under load": ("Just after a value of 100 MB has passed each way, MB", []),
    "shim after load": ("Six seconds later, MB", [Goal(40)]),
    "shim libraries": ("Of that, libraries that a node's shims share, MB", []),
    "guardian": ("The shim's guardian, MB", []),
    "allocation": ("5,000 containers: all allocated, s", []),
    "driver cpu": ("5,000 containers: driver, % of a core", [Goal(20)]),
    "driver memory": ("5,000 containers: KB for each", [Goal(150)]),
    "frozen shim": ("5,000 containers: frozen shim noticed, s", [Goal(60)]),
    "adds": ("5,000 containers: add requests", [Goal(50)]),
    "poll requests": ("5,000 containers: requests for each quiet poll, with the censuses", [Goal(5)]),
    "containers x10": ("Time for 5,000 containers over 500", [Goal(12)]),
    "calls x10": ("Time for 100,000 calls over 10,000", [Goal(12)]),
    "files x10": ("Time for 20,000 files over 2,000", [Goal(12)]),
    "memory growth": ("Memory gained from call 100,000 to 1,000,000, MB", [Goal(5)]),
    "distant rate": ("With 20 ms on the link: calls a second", []),
    "distant trip": ("With 20 ms on the link: round trip, ms", []),
    "items": ("400 items from cold, 1 s of scheduling delay, s", []),
}
