"""What a look at the system's process table tells about one process."""

from typing import NamedTuple


class ProcessInfo(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    birth: float  # With the pid, this tells a process from a later one with the same number.
    resident: int
    virtual: int
    mark: int | None = None  # Inherited from the launch, and read only for the shim's own children.
