"""A run, as its journal tells it. Times are seconds from its start."""

from dataclasses import dataclass, field
from itertools import pairwise

from reef_azbatch.journal.records import Step


@dataclass
class Timeline:
    id: str
    requested: float
    slots: int
    starting: float | None = None
    allocated: float | None = None
    notice: float | None = None
    ended: float | None = None
    outcome: str = "still there at the journal's end"
    lost: bool = False
    node: str = ""
    steps: list[Step] = field(default_factory=list)

    def phases(self, run_end: float) -> tuple[float, float, float, float]:
        """When it was requested, began to start, was allocated and ended. A phase not reached is empty."""
        end = run_end if self.ended is None else self.ended
        allocated = end if self.allocated is None else self.allocated
        # Batch's clock is not the driver's.
        starting = allocated if self.starting is None else min(allocated, max(self.requested, self.starting))
        return self.requested, starting, allocated, end

    def load(self, run_end: float) -> list[tuple[float, float, float]]:
        """The start, the end and the busy share of each stretch in which it worked."""
        _, _, allocated, end = self.phases(run_end)
        clipped = [(min(end, max(allocated, at)), share) for at, share in [*self.steps, (end, 0.0)]]
        return [
            (start, stop, share) for (start, share), (stop, _) in pairwise(clipped) if share and stop > start
        ]


@dataclass(frozen=True)
class Failure:
    at: float
    container: str
    title: str
    detail: str
    process: str = ""


@dataclass(frozen=True)
class Wait:
    at: float
    count: int
    reason: str
    trouble: bool
    message: str


@dataclass
class Run:
    job: str
    time: float  # Since 1970.
    program: str
    emulated: bool
    pool: str
    owned: bool
    vm_size: str
    slots: int
    head: str  # "gateway", "driver" or "".
    end: float = 0.0
    closed: bool = False
    error: str = ""
    containers: dict[str, Timeline] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    spot: dict[str, bool] = field(default_factory=dict)
    # When each node of the job's own pool came and went, by turns.
    node_edges: dict[str, list[float]] = field(default_factory=dict)
    heads: list[tuple[float, str]] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)
    omitted: dict[str, int] = field(default_factory=dict)
    resolution: float = 0.0
    full_at: float | None = None
    damaged_lines: int = 0

    @property
    def known_until(self) -> float:
        """Where the timelines stop."""
        return self.end if self.full_at is None else self.full_at
