"""How cores, memory and GPUs become Batch's only resource, the slot."""

import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction

from reef_azbatch.errors import RequestTooLarge, SettingsError
from reef_azbatch.units import GIB, counted, format_size

MAX_SLOTS_PER_NODE = 256

# Families whose name gives the cores, with the GiB that each core brings.
_GIB_PER_CORE = (
    (r"d(\d+)[ap]?ld?s_v[56]", 2),
    (r"d(\d+)[ap]?d?s?_v[3-6]", 4),
    (r"e(2|4|8|16|20|32|48)[ap]?d?s?_v[3-6]", 8),  # Larger ones have less than 8 GiB a core.
    (r"f(\d+)s_v2", 2),
    (r"a(\d+)_v2", 2),
    (r"a(\d+)m_v2", 8),
)
# Cores, GiB, GPUs.
_LISTED = {
    "nc4as_t4_v3": (4, 28, 1),
    "nc8as_t4_v3": (8, 56, 1),
    "nc16as_t4_v3": (16, 110, 1),
    "nc64as_t4_v3": (64, 440, 4),
    "nc6s_v3": (6, 112, 1),
    "nc12s_v3": (12, 224, 2),
    "nc24s_v3": (24, 448, 4),
    "nc24ads_a100_v4": (24, 220, 1),
    "nc48ads_a100_v4": (48, 440, 2),
    "nc96ads_a100_v4": (96, 880, 4),
    "nc40ads_h100_v5": (40, 320, 1),
    "nc80adis_h100_v5": (80, 640, 2),
    "nd96asr_v4": (96, 900, 8),
    "nd96isr_h100_v5": (96, 1900, 8),
    "hb120rs_v2": (120, 456, 0),
    "hb120rs_v3": (120, 448, 0),
    "d1_v2": (1, 3.5, 0),
    "ds1_v2": (1, 3.5, 0),
    "d2_v2": (2, 7, 0),
    "ds2_v2": (2, 7, 0),
    "d3_v2": (4, 14, 0),
    "ds3_v2": (4, 14, 0),
}


@dataclass(frozen=True)
class Size:
    cores: int
    memory: int
    gpus: int


@dataclass(frozen=True)
class Share:
    """What one container takes of a node."""

    size: Size
    slots: int
    memory_is_limit: bool  # Only memory that was asked for is enforced.


def _look_up(vm_size: str) -> Size | None:
    name = vm_size.lower().removeprefix("standard_")
    if name in _LISTED:
        cores, gib, gpus = _LISTED[name]
        return Size(cores, int(gib * GIB), gpus)
    for pattern, gib in _GIB_PER_CORE:
        if (match := re.fullmatch(pattern, name)) and (cores := int(match[1])):
            return Size(cores, cores * gib * GIB, 0)
    return None


def node_size(vm_size: str, cores: int | None, memory: int | None, gpus: int | None) -> Size:
    """The size of a node: what the settings say, and the table for the rest."""
    known = _look_up(vm_size)
    if known:
        return Size(cores or known.cores, memory or known.memory, known.gpus if gpus is None else gpus)
    if cores and memory:
        return Size(cores, memory, gpus or 0)
    raise SettingsError(
        f"Batch does not tell how large a {vm_size!r} node is, and that size is not in this library's "
        "table. Check its spelling, or set node_cores and node_memory (and node_gpus, if it has any)."
    )


@dataclass(frozen=True)
class PoolShape:
    name: str  # As it reads in a sentence: "pool 'gpu'", or "the job's pool".
    vm_size: str
    node: Size
    slots_per_node: int

    def apart(self, share: Share) -> Share:
        """The same container with over half of a node's slots, since Batch has no anti-affinity."""
        return replace(share, slots=max(share.slots, self.slots_per_node // 2 + 1))

    def room(self, share: Share, nodes: int, *, head: bool) -> int:
        """How many such containers fit on so many nodes, of which a head takes one slot."""
        slots = self.slots_per_node
        if not head or not nodes:
            return nodes * (slots // share.slots)
        return (nodes - 1) * (slots // share.slots) + (slots - 1) // share.slots

    def share(self, cores: int, memory: int | None, gpus: int) -> Share:
        """Round the container's largest share of a node up to whole slots."""
        node = self.node
        wanted = (
            (cores, node.cores, counted(cores, "core"), node.cores),
            (memory or 0, node.memory, f"{format_size(memory or 0)} of memory", format_size(node.memory)),
            (gpus, node.gpus, counted(gpus, "GPU"), node.gpus),
        )
        for amount, available, needs, has in wanted:
            if amount > available:
                raise RequestTooLarge(
                    f"Each container needs {needs}, but a node of {self.name} ({self.vm_size}) has {has}, "
                    "so Batch could never place it. Ask for less, or use larger nodes (the setting pool_id "
                    "or vm_size)."
                )
        largest = max(Fraction(amount, available) for amount, available, _, _ in wanted if amount)
        size = Size(cores, memory or self.node.memory * cores // self.node.cores, gpus)
        return Share(size, math.ceil(largest * self.slots_per_node), memory is not None)
